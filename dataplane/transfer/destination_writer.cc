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
      if (!filling_) {
        const uint64_t size = destination_->StretchAt(offset, Gpu::kStageSize);
        FERRY_ASSIGN_OR_RETURN(GpuBuffer buffer, gpu->Stage(size, Gpu::Place::kPinnedHost));
        filling_ = {gpu, offset, std::move(buffer)};
      }
      const MutableBytes room = filling_->buffer.bytes.subspan(filling_->filled);
      length = std::min(room.size(), data.size());
      std::memcpy(room.data(), data.data(), length);
      filling_->filled += length;
      if (length == room.size()) FERRY_RETURN_IF_ERROR(FlushFilling());
    }
    offset += length;
    data = data.subspan(length);
  }
  return absl::OkStatus();
}

absl::Status DestinationWriter::FlushFilling() {
  const std::optional<Filling> full = std::exchange(filling_, std::nullopt);
  if (!full) return absl::OkStatus();
  return Unpack(*full->gpu, full->offset,
                {full->buffer.bytes.first(full->filled), full->buffer.owner},
                link_ != nullptr ? link_->CountBacklog(full->buffer.bytes.size()) : nullptr);
}

absl::Status DestinationWriter::Unpack(Gpu& gpu, uint64_t offset, const GpuBuffer& from,
                                       std::shared_ptr<void> held) {
  FERRY_ASSIGN_OR_RETURN(
      std::shared_ptr<GpuEvent> copy,
      gpu.Unpack(from.bytes.data(), destination_->SlicesAt(offset, from.bytes.size())));
  ++under_way_;
  AfterCopy(engine_, std::move(copy),
            [self = shared_from_this(), from, held = std::move(held)](const absl::Status& status) {
              self->status_.Update(status);
              self->EndOne();
            });
  return absl::OkStatus();
}

absl::StatusOr<bool> DestinationWriter::Fetch(uint64_t offset, RemoteBytes from, uint64_t size,
                                              const std::shared_ptr<void>& fetched) {
  FERRY_RETURN_IF_ERROR(FlushFilling());
  ++fetches_;
  const std::shared_ptr<void> held(
      this, [self = shared_from_this(), fetched](void*) { --self->fetches_; });
  while (size > 0) {
    uint64_t taken = 0;
    if (link_->fetcher() == nullptr) {
      FERRY_ASSIGN_OR_RETURN(taken, FetchOverIpc(offset, from, size, held));
    } else if (taken = FetchInPlace(offset, from, size, held);
               taken == 0 && destination_->GpuAt(offset) != nullptr) {
      FERRY_ASSIGN_OR_RETURN(taken, FetchAndUnpack(offset, from, size, held));
    }
    if (taken == 0) return false;
    offset += taken;
    from.address += taken;
    size -= taken;
  }
  return true;
}

absl::StatusOr<uint64_t> DestinationWriter::FetchOverIpc(uint64_t offset, const RemoteBytes& from,
                                                         uint64_t size,
                                                         const std::shared_ptr<void>& held) {
  Gpu* target = destination_->GpuAt(offset);
  Gpu* gpu = target != nullptr ? target : destination_->any_gpu();
  if (gpu == nullptr) return 0;
  const bool one_run = target != nullptr && destination_->RunAt(offset).size() >= size;
  if (!one_run) size = destination_->StretchAt(offset, std::min<uint64_t>(size, Gpu::kStageSize));
  const absl::StatusOr<GpuBuffer> mapped = gpu->Import(from.key, from.address, size);
  if (!mapped.ok()) {
    if (!absl::IsAlreadyExists(mapped.status())) {
      link_->NoteStaging(WithContext("CUDA IPC cannot map the peer's memory", mapped.status()));
    }
    return 0;
  }
  if (target != nullptr) {
    FERRY_RETURN_IF_ERROR(Unpack(*gpu, offset, *mapped, held));
    return size;
  }

  // A host tensor in a group of GPU tensors.
  FERRY_ASSIGN_OR_RETURN(const GpuBuffer stage, gpu->Stage(size, Gpu::Place::kPinnedHost));
  const TensorView view(mapped->bytes.data(), DType::kUInt8, {static_cast<int64_t>(size)});
  FERRY_ASSIGN_OR_RETURN(const StridedBytes source, StridedBytes::From(view, Access::kRead));
  const Slice slice{&source, 0, size};
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<GpuEvent> copy,
                         gpu->Pack({&slice, 1}, stage.bytes.data()));
  ++under_way_;
  AfterCopy(engine_, std::move(copy),
            [this, held, offset, stage, owner = mapped->owner](const absl::Status& status) {
              status_.Update(status);
              if (status.ok() && destination_ != nullptr) destination_->Unpack(offset, stage.bytes);
              EndOne();
            });
  return size;
}

uint64_t DestinationWriter::FetchInPlace(uint64_t offset, const RemoteBytes& from, uint64_t size,
                                         const std::shared_ptr<void>& held) {
  Gpu* gpu = destination_->GpuAt(offset);
  MutableBytes to = destination_->RunAt(offset);
  to = to.first(std::min<uint64_t>(to.size(), size));
  // UCX would put a short read into GPU memory with a blocking copy of its own.
  const auto too_short = [&] { return gpu != nullptr && to.size() < kShortestDirectRun; };
  if (too_short() || (gpu != nullptr && link_->gpu_pinner() == nullptr)) return 0;
  if (!pins_) pins_.emplace(link_->fetcher()->registrar(), *destination_);
  absl::StatusOr<std::shared_ptr<MemoryRegion>> pinned =
      gpu != nullptr ? pins_->OnGpuAt(*gpu, to) : pins_->At(to);
  if (!pinned.ok()) {
    link_->NoteCopying(pinned.status());
    return 0;
  }
  to = (*pinned)->Clip(to);
  if (too_short()) return 0;
  Read(from, to, *std::move(pinned), [held] {});
  return to.size();
}

absl::StatusOr<uint64_t> DestinationWriter::FetchAndUnpack(uint64_t offset, const RemoteBytes& from,
                                                           uint64_t size,
                                                           const std::shared_ptr<void>& held) {
  Gpu& gpu = *destination_->GpuAt(offset);
  MemoryRegistrar* direct = link_->gpu_pinner();
  size = destination_->StretchAt(offset, std::min<uint64_t>(size, Gpu::kStageSize),
                                 direct != nullptr ? kShortestDirectRun : UINT64_MAX);
  GpuBuffer stage;
  absl::StatusOr<std::shared_ptr<MemoryRegion>> pinned;
  if (direct != nullptr && size >= kShortestDirectRun) {
    FERRY_ASSIGN_OR_RETURN(stage, gpu.Stage(size, Gpu::Place::kOnGpu));
    pinned = PinStage(*direct, gpu, stage.bytes);
    if (!pinned.ok()) link_->NoteStaging(pinned.status());
  }
  if (!pinned.ok()) {
    FERRY_RETURN_IF_ERROR(link_->CheckMayStage());
    FERRY_ASSIGN_OR_RETURN(stage, gpu.Stage(size, Gpu::Place::kPinnedHost));
    pinned = link_->fetcher()->registrar().Pin(stage.bytes);
  }
  if (!pinned.ok()) {
    link_->NoteCopying(pinned.status());
    return 0;
  }
  Read(from, stage.bytes, *std::move(pinned), [this, &gpu, offset, stage, held] {
    if (destination_ == nullptr || link_->failed()) return;
    status_.Update(Unpack(gpu, offset, stage, held));
  });
  return size;
}

void DestinationWriter::Read(const RemoteBytes& from, MutableBytes to,
                             std::shared_ptr<MemoryRegion> pinned, std::function<void()> then) {
  ++under_way_;
  ++reads_;
  link_->fetcher()->Fetch(from, to, std::move(pinned),
                          [self = shared_from_this(), then = std::move(then)] {
                            self->link_->NoteBulkProgress();
                            if (--self->reads_ == 0) self->reclaim_.reset();
                            then();
                            self->EndOne();
                          });
}

void DestinationWriter::Restart(std::function<void()> then) {
  filling_.reset();
  WhenIdle(std::move(then));
}

void DestinationWriter::Release(std::function<void()> then) {
  destination_ = nullptr;
  filling_.reset();
  if (reads_ > 0) reclaim_ = link_->Reclaim();
  WhenIdle(std::move(then));
}

void DestinationWriter::WhenIdle(std::function<void()> then) {
  when_idle_ = std::move(then);
  ++under_way_;
  EndOne();
}

void DestinationWriter::EndOne() {
  if (--under_way_ > 0) return;
  if (const auto then = std::exchange(when_idle_, nullptr)) then();
}

}  // namespace tensorferry
