#include "dataplane/ucx/factories.h"

#include <sys/statvfs.h>

#include "absl/strings/match.h"

#include "base/status.h"
#include "base/text.h"
#include "dataplane/ucx/lane.h"

namespace tensorferry {
namespace {

constexpr LaneSizes kShmSizes = {.segment = 60 << 10};  // UCX's limit is 64 KiB.
constexpr size_t kShmQueueLength = 16;
// The kernel copies from memory that is not in the cache at half the speed of memcpy.
constexpr LaneSizes kTcpSizes = {.segment = 512 << 10, .largest_in_place = 16 << 20};

class UcxFactory : public LaneFactory {
 public:
  UcxFactory(ProgressEngine& engine, std::shared_ptr<UcxContext> context, const LaneSizes& sizes)
      : engine_(engine), context_(std::move(context)), sizes_(sizes) {}

  absl::StatusOr<std::shared_ptr<RemoteLane>> Open() override {
    FERRY_ASSIGN_OR_RETURN(std::shared_ptr<UcxWorker> worker, WorkerForLane());
    return std::make_shared<UcxLane>(std::move(worker), sizes_);
  }
  size_t segment_size() const override { return sizes_.segment; }
  // Lanes own their workers, and workers the context.
  bool idle() const override { return context_.use_count() == 1; }

 protected:
  virtual absl::StatusOr<std::shared_ptr<UcxWorker>> WorkerForLane() {
    return UcxWorker::Create(engine_, context_);
  }

 private:
  ProgressEngine& engine_;
  const std::shared_ptr<UcxContext> context_;
  const LaneSizes sizes_;
};

// A worker for each lane: a peer that dies while writing can block a worker's queue for good.
class SharedMemoryFactory : public UcxFactory {
 public:
  using UcxFactory::UcxFactory;

 private:
  absl::StatusOr<std::shared_ptr<UcxWorker>> WorkerForLane() override {
    // Both ends' queues, and as much again for others.
    const uint64_t needed = 4 * kShmSizes.segment * kShmQueueLength;
    struct statvfs space {};
    if (statvfs("/dev/shm", &space) != 0) return ErrnoError("/dev/shm cannot be used");
    const uint64_t available = uint64_t{space.f_bavail} * space.f_frsize;
    if (space.f_blocks != 0 && available < needed) {
      return Error(absl::StatusCode::kResourceExhausted, "/dev/shm has ", FormatByteSize(available),
                   " free and a link needs ", FormatByteSize(needed));
    }
    return UcxFactory::WorkerForLane();
  }
};

// One worker for all lanes: one port, and one system call to poll them.
class TcpFactory : public UcxFactory {
 public:
  using UcxFactory::UcxFactory;

 private:
  absl::StatusOr<std::shared_ptr<UcxWorker>> WorkerForLane() override {
    if (std::shared_ptr<UcxWorker> worker = shared_.lock()) return worker;
    FERRY_ASSIGN_OR_RETURN(std::shared_ptr<UcxWorker> worker, UcxFactory::WorkerForLane());
    shared_ = worker;
    return worker;
  }

  std::weak_ptr<UcxWorker> shared_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<LaneFactory>> MakeSharedMemoryFactory(ProgressEngine& engine) {
  const std::vector<UcxSetting> settings = {
      // Never cma, which can report success with the wrong bytes.
      {"TLS", "posix"},
      {"MM_ERROR_HANDLING", "y"},
      {"MM_SEG_SIZE", absl::StrCat(kShmSizes.segment)},
      {"MM_FIFO_SIZE", absl::StrCat(kShmQueueLength)},
      {"MM_FIFO_ELEM_SIZE", "256"},
      // The queue's buffers and a spare, in one segment that the probe makes the peer map.
      {"MM_RX_BUFS_GROW", absl::StrCat(kShmQueueLength + 1)},
  };
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<UcxContext> context, UcxContext::Create(settings));
  return std::make_unique<SharedMemoryFactory>(engine, std::move(context), kShmSizes);
}

absl::StatusOr<std::unique_ptr<LaneFactory>> MakeTcpFactory(ProgressEngine& engine,
                                                            const NetworkInterface& interface) {
  std::vector<UcxSetting> settings = {
      {"TLS", "tcp"},
      {"NET_DEVICES", interface.name},
      {"TCP_TX_SEG_SIZE", absl::StrCat(kTcpSizes.segment)},
      {"TCP_RX_SEG_SIZE", absl::StrCat(kTcpSizes.segment)},
      // Or connecting to a silent address would block every link.
      {"TCP_CONN_NB", "y"},
  };
  if (absl::StrContains(interface.address, ':')) settings.push_back({"TCP_AF_PRIO", "inet6,inet"});
  if (LoadedUcxVersion() >= UcxVersion{1, 16}) settings.push_back({"TCP_BRIDGE_ENABLE", "y"});
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<UcxContext> context, UcxContext::Create(settings));
  return std::make_unique<TcpFactory>(engine, std::move(context), kTcpSizes);
}

}  // namespace tensorferry
