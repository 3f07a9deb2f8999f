#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"

#include "dataplane/engine/progress_engine.h"
#include "dataplane/transfer/payload_regions.h"

namespace tensorferry {

class Link;

// The writes to one message's destination that do not end at once: reads of the peer's memory, and
// the GPU's copies. They may outlive the message. Used under the engine's lock.
class DestinationWriter : public std::enable_shared_from_this<DestinationWriter> {
 public:
  // `link` is null for a message that came whole.
  DestinationWriter(ProgressEngine& engine, std::shared_ptr<Link> link, const Payload& destination)
      : engine_(engine), link_(std::move(link)), destination_(&destination) {}

  // Bytes must come in order, through either of these.
  absl::Status Write(uint64_t offset, Bytes data);
  // False if the offer cannot be taken. `fetched` is dropped once `from` is no longer read.
  absl::StatusOr<bool> Fetch(uint64_t offset, RemoteBytes from, uint64_t size,
                             const std::shared_ptr<void>& fetched);
  bool fetching() const { return fetches_ > 0; }
  // Of the copies that have ended.
  const absl::Status& status() const { return status_; }

  // Each calls `then` once nothing is under way, and replaces an earlier `then`.
  // After the first, the bytes may come again from the start. After the second, no write begins.
  void Restart(std::function<void()> then);
  void Release(std::function<void()> then);

 private:
  // Pinned memory that collects chunks until they are worth a copy.
  struct Filling {
    Gpu* gpu;
    uint64_t offset;
    GpuBuffer buffer;
    size_t filled = 0;
  };

  absl::Status FlushFilling();
  absl::Status Unpack(Gpu& gpu, uint64_t offset, const GpuBuffer& from, std::shared_ptr<void> held);
  // Each takes the start of the range, and returns how many bytes: 0 if it cannot.
  absl::StatusOr<uint64_t> FetchOverIpc(uint64_t offset, const RemoteBytes& from, uint64_t size,
                                        const std::shared_ptr<void>& held);
  uint64_t FetchInPlace(uint64_t offset, const RemoteBytes& from, uint64_t size,
                        const std::shared_ptr<void>& held);
  absl::StatusOr<uint64_t> FetchAndUnpack(uint64_t offset, const RemoteBytes& from, uint64_t size,
                                          const std::shared_ptr<void>& held);
  void Read(const RemoteBytes& from, MutableBytes to, std::shared_ptr<MemoryRegion> pinned,
            std::function<void()> then);
  void WhenIdle(std::function<void()> then);
  void EndOne();

  ProgressEngine& engine_;
  const std::shared_ptr<Link> link_;
  const Payload* destination_;  // Null once released.
  std::optional<PayloadRegions> pins_;
  std::optional<Filling> filling_;
  absl::Status status_;

  int under_way_ = 0;
  int reads_ = 0;    // Of those, the ones that a frozen peer could hold up.
  int fetches_ = 0;  // Offers that are still being read.
  std::function<void()> when_idle_;
  std::shared_ptr<void> reclaim_;
};

}  // namespace tensorferry
