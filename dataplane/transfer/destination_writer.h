#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"

#include "dataplane/engine/gpu_wait.h"
#include "dataplane/engine/progress_engine.h"
#include "dataplane/transfer/payload_regions.h"
#include "dataplane/transport/bulk_carrier.h"
#include "dataplane/transport/memory_gate.h"

namespace tensorferry {

class Link;

// Tracks the writes to one message's destination that do not end at once: reads of the peer's
// memory, and the GPU's copies. The message and those writes share it, since they may outlive the
// message. Used under the engine lock.
class DestinationWriter : public std::enable_shared_from_this<DestinationWriter> {
 public:
  // `link` is null for a message that came whole.
  DestinationWriter(ProgressEngine& engine, std::shared_ptr<Link> link, const Payload& destination)
      : engine_(engine),
        link_(std::move(link)),
        destination_(&destination),
        regions_(destination) {}

  using Outcome = absl::StatusOr<RemoteReader::Started>;

  // Bytes for a GPU or a transposed tensor gather until they fill a buffer, a write leaves a gap,
  // or FlushStaging.
  void Write(uint64_t offset, Bytes data) REQUIRES_ENGINE;
  void FlushStaging() REQUIRES_ENGINE;
  // Returns as RemoteReader::Read does. If the reader goes on later and then refuses or fails,
  // `on_late_failure` gets that instead.
  Outcome Read(RemoteReader& reader, const RemoteBytes& from, uint64_t offset,
               const GrantHold& grant, std::function<void(const Outcome&)> on_late_failure)
      REQUIRES_ENGINE;
  void WriteStaged(const StagedBytes& staged) REQUIRES_ENGINE;
  bool reading_grants() const { return open_grants_ > 0; }
  // The first error of the copies that have ended.
  const absl::Status& status() const { return status_; }

  // Each calls `then` once nothing is under way, and replaces an earlier `then`.
  // After Restart, the bytes may come again from the start. After Release, no write begins.
  void Restart(std::function<void()> then) REQUIRES_ENGINE;
  void Release(std::function<void()> then) REQUIRES_ENGINE;

  // For readers.
  const Payload& destination() const { return *destination_; }
  LinkPath& path() const;
  PayloadRegions& regions() { return regions_; }
  // False once the link has lost its connection, and with it the reader.
  bool may_read() const;
  // Other threads may use the destination inside this, which Restart and Release close.
  const std::shared_ptr<MemoryGate>& gate();
  void NoteOutcome(const absl::Status& of_copy) { status_.Update(of_copy); }
  // Queues a copy to the destination's GPU memory at `offset`. `held` outlives it.
  void CopyToGpu(Gpu& gpu, uint64_t offset, Layout from, MemoryOwner held) REQUIRES_ENGINE;

  // These let a read go on from a later poll, unless the writer is restarted or released first.
  // `then` must keep the grant, and returns as RemoteReader::Read does.
  void ContinueAfter(std::shared_ptr<GpuEvent> event,
                     std::function<Outcome(const absl::Status&)> then) REQUIRES_ENGINE;
  // This one lets go of the engine lock in between.
  void ContinueLater(std::function<Outcome()> then) REQUIRES_ENGINE;
  // With an idle buffer, this one returns what `then` does. Otherwise it returns `size`.
  Outcome WithStaging(Gpu& gpu, size_t size, Gpu::Place place,
                      std::function<Outcome(const GpuBuffer&)> then) REQUIRES_ENGINE;
  // Copies GPU memory to the destination's host memory at `offset`.
  void CopyToHost(Gpu& gpu, uint64_t offset, Layout from, MemoryOwner held,
                  std::function<Outcome()> then) REQUIRES_ENGINE;

  // Counts a read of the peer's memory until the result is called, which must be under the lock.
  // If it reads into a staging buffer, that is then copied to `gpu` at `offset`.
  std::function<void()> BeginRead(GrantHold grant, Gpu* gpu = nullptr, uint64_t offset = 0,
                                  GpuBuffer stage = {});

 private:
  // Host memory that collects chunks until they are worth a copy. Without a GPU, it holds a band.
  struct Staging : StagedBytes {
    size_t filled = 0;
  };

  // Starts to gather the bytes from `offset` on, unless `size` of them are better written at once.
  void BeginStaging(uint64_t offset, size_t size);
  GpuCallback Continuation(std::function<Outcome(const absl::Status&)> then);
  void Copy(Gpu& gpu, GpuCopy copy, MemoryOwner held) REQUIRES_ENGINE;
  void CloseGate();
  void WhenIdle(std::function<void()> then) REQUIRES_ENGINE;
  void EndOne() REQUIRES_ENGINE;

  ProgressEngine& engine_;
  const std::shared_ptr<Link> link_;
  const Payload* destination_;  // Null once released.
  PayloadRegions regions_;
  std::optional<Staging> staging_;
  ByteBuffer band_;
  std::shared_ptr<MemoryGate> gate_;
  absl::Status status_;

  int in_flight_ = 0;
  int reads_ = 0;        // Of those, the ones that a frozen peer could hold up.
  int open_grants_ = 0;  // Grants since the last restart that are still being read.
  int restarts_ = 0;
  std::function<void(const Outcome&)> on_late_failure_;  // Of the read whose step is running.
  std::function<void()> when_idle_;
  ReclaimGuard reclaim_;
};

}  // namespace tensorferry
