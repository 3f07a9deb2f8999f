#include "dataplane/transfer/destination_writer.h"

#include <algorithm>
#include <cstring>

#include "base/status.h"
#include "dataplane/engine/gpu_wait.h"
#include "dataplane/link/link.h"

namespace tensorferry {

absl::Status DestinationWriter::Write(uint64_t offset, Bytes data) {
  while (!data.empty()) {
    Gpu* gpu = destination_->GpuAt(offset);
    size_t length = 0;
    if (gpu == nullptr) {
      length = destination_->StretchAt(offset, data.size());
      destination_->Unpack(offset, data.first(length));
    } else {
      if (!staging_) {
        const uint64_t size = destination_->StretchAt(offset, Gpu::kStageSize);
        FERRY_ASSIGN_OR_RETURN(GpuBuffer buffer,
                               gpu->AllocateStaging(size, Gpu::Place::kPinnedHost));
        staging_ = {gpu, offset, std::move(buffer)};
      }
      const MutableBytes room = staging_->buffer.bytes.subspan(staging_->filled);
      length = std::min(room.size(), data.size());
      std::memcpy(room.data(), data.data(), length);
      staging_->filled += length;
      if (length == room.size()) FERRY_RETURN_IF_ERROR(FlushStaging());
    }
    offset += length;
    data = data.subspan(length);
  }
  return absl::OkStatus();
}

absl::Status DestinationWriter::FlushStaging() {
  const std::optional<Staging> full = std::exchange(staging_, std::nullopt);
  if (!full) return absl::OkStatus();
  return CopyToGpu(*full->gpu, full->offset,
                   {full->buffer.bytes.first(full->filled),
                    link_ != nullptr ? link_->CountBacklog(full->buffer) : full->buffer.owner});
}

absl::StatusOr<RemoteReader::Started> DestinationWriter::Read(RemoteReader& reader,
                                                              RemoteBytes from, uint64_t offset,
                                                              const GrantHold& grant) {
  FERRY_RETURN_IF_ERROR(FlushStaging());
  ++open_grants_;
  const auto counted =
      std::make_shared<GrantGuard>([self = shared_from_this(), grant] { --self->open_grants_; });
  const uint64_t size = from.size;
  while (from.size > 0) {
    FERRY_ASSIGN_OR_RETURN(const RemoteReader::Started started,
                           reader.Read(from, *this, offset, counted));
    if (started.size == 0) return started;
    offset += started.size;
    from.address += started.size;
    from.size -= started.size;
  }
  return RemoteReader::Started{size};
}

LinkPath& DestinationWriter::path() const { return link_->data_path(); }

absl::Status DestinationWriter::CopyToGpu(Gpu& gpu, uint64_t offset, const GpuBuffer& from,
                                          GrantHold grant) {
  FERRY_ASSIGN_OR_RETURN(
      std::shared_ptr<GpuEvent> copy,
      gpu.Unpack(from.bytes.data(), destination_->SlicesAt(offset, from.bytes.size())));
  ++in_flight_;
  AfterCopy(engine_, std::move(copy),
            [self = shared_from_this(), from, grant = std::move(grant)](const absl::Status& status)
                REQUIRES_ENGINE {
                  self->status_.Update(status);
                  self->EndOne();
                });
  return absl::OkStatus();
}

void DestinationWriter::CopyToHostAfter(std::shared_ptr<GpuEvent> filled, uint64_t offset,
                                        GpuBuffer from, GrantHold grant) {
  ++in_flight_;
  AfterCopy(engine_, std::move(filled),
            [self = shared_from_this(), offset, from = std::move(from),
             grant = std::move(grant)](const absl::Status& status) REQUIRES_ENGINE {
              self->status_.Update(status);
              if (status.ok() && self->destination_ != nullptr)
                self->destination_->Unpack(offset, from.bytes);
              self->EndOne();
            });
}

std::function<void()> DestinationWriter::BeginRead(GrantHold grant, Gpu* gpu, uint64_t offset,
                                                   GpuBuffer stage) {
  ++in_flight_;
  ++reads_;
  return [self = shared_from_this(), grant = std::move(grant), gpu, offset,
          stage = std::move(stage)]() REQUIRES_ENGINE {
    self->link_->NoteBulkProgress();
    if (--self->reads_ == 0) self->reclaim_.Reset();
    if (gpu != nullptr && self->destination_ != nullptr && !self->link_->failed()) {
      self->status_.Update(self->CopyToGpu(*gpu, offset, stage, grant));
    }
    self->EndOne();
  };
}

void DestinationWriter::Restart(std::function<void()> then) {
  staging_.reset();
  WhenIdle(std::move(then));
}

void DestinationWriter::Release(std::function<void()> then) {
  destination_ = nullptr;
  staging_.reset();
  if (reads_ > 0) reclaim_ = link_->Reclaim();
  WhenIdle(std::move(then));
}

void DestinationWriter::WhenIdle(std::function<void()> then) {
  when_idle_ = std::move(then);
  ++in_flight_;
  EndOne();
}

void DestinationWriter::EndOne() {
  if (--in_flight_ > 0) return;
  if (const auto then = std::exchange(when_idle_, nullptr)) then();
}

}  // namespace tensorferry
