#include "dataplane/transfer/destination_writer.h"

#include <algorithm>
#include <cstring>

#include "base/status.h"
#include "dataplane/engine/gpu_wait.h"
#include "dataplane/link/link.h"

namespace tensorferry {
namespace {

MemoryOwner Both(MemoryOwner one, MemoryOwner other) {
  return std::make_shared<std::pair<MemoryOwner, MemoryOwner>>(std::move(one), std::move(other));
}

}  // namespace

void DestinationWriter::Write(uint64_t offset, Bytes data) {
  if (staging_ && staging_->offset + staging_->filled != offset) FlushStaging();
  while (!data.empty()) {
    if (!staging_) BeginStaging(offset, data.size());
    size_t length = 0;
    if (!staging_) {
      length = destination_->StretchAt(offset, data.size());
      destination_->Unpack(offset, data.first(length));
    } else {
      const MutableBytes room = staging_->buffer.bytes.subspan(staging_->filled);
      length = std::min(room.size(), data.size());
      std::memcpy(room.data(), data.data(), length);
      staging_->filled += length;
      if (length == room.size()) FlushStaging();
    }
    offset += length;
    data = data.subspan(length);
  }
}

void DestinationWriter::BeginStaging(uint64_t offset, size_t size) {
  if (destination_->GpuAt(offset) != nullptr) {
    staging_ = {StagedBytes::For(*destination_, offset, Gpu::kStageSize)};
  } else if (const uint64_t band = destination_->PreferredPieceAt(offset); band > size) {
    band_.clear();
    staging_ = {{.offset = offset, .buffer = {band_.Extend(band), nullptr}}};
  }
}

void DestinationWriter::FlushStaging() {
  std::optional<Staging> full = std::exchange(staging_, std::nullopt);
  if (!full) return;
  const Bytes bytes = full->buffer.bytes = full->buffer.bytes.first(full->filled);
  if (full->gpu != nullptr) return WriteStaged(*full);
  status_.Update(destination_->CheckMemory(full->offset, bytes.size()));
  if (status_.ok()) destination_->Unpack(full->offset, bytes);
}

void DestinationWriter::WriteStaged(const StagedBytes& staged) {
  Gpu& gpu = *staged.gpu;
  const Bytes bytes = staged.buffer.bytes;
  MemoryOwner held = link_ != nullptr ? link_->CountBacklog(staged.buffer) : staged.buffer.owner;
  if (staged.pinned) return CopyToGpu(gpu, staged.offset, Layout(bytes), std::move(held));
  ++in_flight_;
  const auto copy = [self = shared_from_this(), &gpu, bytes, held,
                     to = destination_->LayoutAt(staged.offset, bytes.size())](
                        const absl::StatusOr<GpuBuffer>& pinned) REQUIRES_ENGINE {
    self->status_.Update(pinned.status());
    if (pinned.ok()) {
      std::memcpy(pinned->bytes.data(), bytes.data(), bytes.size());
      self->Copy(gpu, {Layout(pinned->bytes), to}, Both(held, pinned->owner));
    }
    self->EndOne();
  };
  tensorferry::WithStaging(engine_, gpu, bytes.size(), Gpu::Place::kPinnedHost, copy);
}

DestinationWriter::Outcome DestinationWriter::Read(
    RemoteReader& reader, const RemoteBytes& from, uint64_t offset, const GrantHold& grant,
    std::function<void(const Outcome&)> on_late_failure) {
  FlushStaging();
  on_late_failure_ = std::move(on_late_failure);
  ++open_grants_;
  const auto counted =
      std::make_shared<GrantGuard>([self = shared_from_this(), grant, restarts = restarts_] {
        if (restarts == self->restarts_) --self->open_grants_;
      });
  return reader.Read(from, *this, offset, counted);
}

bool DestinationWriter::may_read() const { return link_->is_connected(); }

LinkPath& DestinationWriter::path() const { return link_->data_path(); }

const std::shared_ptr<MemoryGate>& DestinationWriter::gate() {
  if (gate_ == nullptr) gate_ = std::make_shared<MemoryGate>();
  return gate_;
}

void DestinationWriter::CloseGate() {
  if (const std::shared_ptr<MemoryGate> gate = std::exchange(gate_, nullptr)) gate->Close();
}

void DestinationWriter::CopyToGpu(Gpu& gpu, uint64_t offset, Layout from, MemoryOwner held) {
  Layout to = destination_->LayoutAt(offset, from.size());
  Copy(gpu, {std::move(from), std::move(to)}, std::move(held));
}

void DestinationWriter::Copy(Gpu& gpu, GpuCopy copy, MemoryOwner held) {
  ++in_flight_;
  AfterCopy(engine_, gpu.CopyIn(std::move(copy)),
            [self = shared_from_this(), held = std::move(held)](const absl::Status& status)
                REQUIRES_ENGINE {
                  self->status_.Update(status);
                  self->EndOne();
                });
}

GpuCallback DestinationWriter::Continuation(std::function<Outcome(const absl::Status&)> then) {
  return [this, self = shared_from_this(), restarts = restarts_, on_failure = on_late_failure_,
          then = std::move(then)](const absl::Status& status) REQUIRES_ENGINE {
    if (restarts != restarts_ || destination_ == nullptr || !may_read()) return;
    on_late_failure_ = on_failure;
    const Outcome outcome = then(status);
    if (!outcome.ok() || outcome->size == 0) on_failure(outcome);
  };
}

void DestinationWriter::ContinueAfter(std::shared_ptr<GpuEvent> event,
                                      std::function<Outcome(const absl::Status&)> then) {
  AfterCopy(engine_, std::move(event), Continuation(std::move(then)));
}

void DestinationWriter::ContinueLater(std::function<Outcome()> then) {
  engine_.NextRound(std::bind_front(
      Continuation([then = std::move(then)](const absl::Status&) { return then(); }),
      absl::OkStatus()));
}

DestinationWriter::Outcome DestinationWriter::WithStaging(
    Gpu& gpu, size_t size, Gpu::Place place, std::function<Outcome(const GpuBuffer&)> then) {
  if (const std::optional<GpuBuffer> idle = gpu.TakeIdleStaging(size, place)) return then(*idle);
  const auto buffer = std::make_shared<GpuBuffer>();
  ContinueAfter(PostAllocation(gpu, size, place, buffer),
                [buffer, then = std::move(then)](const absl::Status& status) {
                  return status.ok() ? then(*buffer) : status;
                });
  return RemoteReader::Started{size};
}

void DestinationWriter::CopyToHost(Gpu& gpu, uint64_t offset, Layout from, MemoryOwner held,
                                   std::function<Outcome()> then) {
  const size_t size = from.size();
  const auto copy = [this, &gpu, offset, from = std::move(from), held = std::move(held),
                     then = std::move(then)](const GpuBuffer& stage) REQUIRES_ENGINE {
    ContinueAfter(gpu.CopyOut({from, Layout(stage.bytes)}),
                  [this, offset, stage, held, then](const absl::Status& status) -> Outcome {
                    FERRY_RETURN_IF_ERROR(status);
                    FERRY_RETURN_IF_ERROR(destination_->CheckMemory(offset, stage.bytes.size()));
                    destination_->Unpack(offset, stage.bytes);
                    return then();
                  });
    return RemoteReader::Started{stage.bytes.size()};
  };
  WithStaging(gpu, size, Gpu::Place::kPinnedHost, copy).IgnoreError();  // Only later steps fail.
}

std::function<void()> DestinationWriter::BeginRead(GrantHold grant, Gpu* gpu, uint64_t offset,
                                                   GpuBuffer stage) {
  ++in_flight_;
  ++reads_;
  return [self = shared_from_this(), grant = std::move(grant), gpu, offset,
          stage = std::move(stage)]() REQUIRES_ENGINE {
    self->link_->NoteBulkProgress();
    if (--self->reads_ == 0) self->reclaim_.Reset();
    if (gpu != nullptr && self->destination_ != nullptr && self->may_read()) {
      self->CopyToGpu(*gpu, offset, Layout(stage.bytes), Both(stage.owner, grant));
    }
    self->EndOne();
  };
}

void DestinationWriter::Restart(std::function<void()> then) {
  CloseGate();
  ++restarts_;
  open_grants_ = 0;
  regions_.Clear();
  staging_.reset();
  WhenIdle(std::move(then));
}

void DestinationWriter::Release(std::function<void()> then) {
  CloseGate();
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
