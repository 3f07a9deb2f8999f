#include "dataplane/ucx/factories.h"

#include <sys/statvfs.h>

#include "absl/strings/match.h"

#include "base/status.h"
#include "base/text.h"
#include "dataplane/transports.h"
#include "dataplane/ucx/environment.h"
#include "dataplane/ucx/lane.h"
#include "dataplane/ucx/worker_source.h"

namespace tensorferry {
namespace {

using enum UcxSetting::Strength;

constexpr LaneSizes kShmSizes = {.segment = 60 << 10};  // UCX's limit is 64 KiB.
constexpr size_t kShmQueueLength = 16;
// The kernel copies from memory that is not in the cache at half the speed of memcpy.
constexpr LaneSizes kTcpSizes = {.segment = 512 << 10, .largest_in_place = 16 << 20};

class UcxFactory : public LaneFactory {
 public:
  UcxFactory(ProgressEngine& engine, std::shared_ptr<UcxContext> context, const LaneSizes& sizes)
      : workers_(engine), context_(std::move(context)), sizes_(sizes) {}

  size_t segment_size() const override { return sizes_.segment; }
  bool idle() const override { return workers_.idle(); }

 protected:
  UcxWorkerSource workers_;
  const std::shared_ptr<UcxContext> context_;
  const LaneSizes sizes_;
};

class SharedMemoryFactory : public UcxFactory {
 public:
  using UcxFactory::UcxFactory;

  absl::StatusOr<OpenedLane> Open() override {
    // Both ends' queues, and as much again for others.
    const uint64_t needed = 4 * sizes_.segment * kShmQueueLength;
    struct statvfs space {};
    if (statvfs("/dev/shm", &space) != 0) return ErrnoError("/dev/shm cannot be used");
    const uint64_t available = uint64_t{space.f_bavail} * space.f_frsize;
    if (space.f_blocks != 0 && available < needed) {
      return Error(absl::StatusCode::kResourceExhausted, "/dev/shm has ", FormatByteSize(available),
                   " free and a link needs ", FormatByteSize(needed));
    }
    // A peer that dies while writing can block a worker's queue for good.
    FERRY_ASSIGN_OR_RETURN(std::shared_ptr<UcxWorker> worker, workers_.Private(context_));
    return OpenedLane{std::make_shared<UcxLane>(std::move(worker), sizes_)};
  }
};

class TcpFactory : public UcxFactory {
 public:
  TcpFactory(ProgressEngine& engine, std::shared_ptr<UcxContext> context, const LaneSizes& sizes,
             NetworkInterface interface)
      : UcxFactory(engine, std::move(context), sizes),
        interface_(std::move(interface)),
        remark_(RemarkOnInterface(interface_, ListInterfaces())) {}

  absl::StatusOr<OpenedLane> Open() override {
    // One port, and one system call to poll every lane.
    FERRY_ASSIGN_OR_RETURN(std::shared_ptr<UcxWorker> worker, workers_.Shared(context_));
    return OpenedLane{std::make_shared<UcxLane>(std::move(worker), sizes_), interface_.name,
                      remark_};
  }

 private:
  const NetworkInterface interface_;
  const std::string remark_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<LaneFactory>> MakeSharedMemoryFactory(ProgressEngine& engine) {
  const std::vector<UcxSetting> settings = {
      // Never cma, which can report success with the wrong bytes.
      {"TLS", "posix", kDerived},
      {"MM_ERROR_HANDLING", "y", kRequired},
      // Each end writes into the other's queue as if it had its own shape.
      {"MM_SEG_SIZE", absl::StrCat(kShmSizes.segment), kRequired},
      {"MM_FIFO_SIZE", absl::StrCat(kShmQueueLength), kRequired},
      {"MM_FIFO_ELEM_SIZE", "256", kRequired},
      // The queue's buffers and a spare, in one segment that the probe makes the peer map.
      {"MM_RX_BUFS_GROW", absl::StrCat(kShmQueueLength + 1), kDefault},
  };
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<UcxContext> context, UcxContext::Create(settings));
  return std::make_unique<SharedMemoryFactory>(engine, std::move(context), kShmSizes);
}

absl::StatusOr<std::unique_ptr<LaneFactory>> MakeTcpFactory(ProgressEngine& engine,
                                                            const NetworkInterface& interface) {
  LaneSizes sizes = kTcpSizes;
  if (const std::optional<std::string> chosen = UcxVariable("TCP_TX_SEG_SIZE")) {
    sizes.segment = ParseByteSize(*chosen).value_or(0);
    if (sizes.segment < 4096) return Invalid("UCX_TCP_TX_SEG_SIZE must be a size from 4K up");
  }
  std::vector<UcxSetting> settings = {
      {"TLS", "tcp", kDerived},
      {"NET_DEVICES", interface.name, kDerived},
      {"TCP_TX_SEG_SIZE", absl::StrCat(sizes.segment), kDerived},
      // A larger segment than the receiver's would crash it.
      {"TCP_RX_SEG_SIZE", absl::StrCat(sizes.segment), kRequired},
      // Or connecting to a silent address would block every link.
      {"TCP_CONN_NB", "y", kRequired},
  };
  if (absl::StrContains(interface.address, ':'))
    settings.push_back({"TCP_AF_PRIO", "inet6,inet", kDefault});
  if (LoadedUcxVersion() >= UcxVersion{1, 16})
    settings.push_back({"TCP_BRIDGE_ENABLE", "y", kDefault});
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<UcxContext> context, UcxContext::Create(settings));
  return std::make_unique<TcpFactory>(engine, std::move(context), sizes, interface);
}

}  // namespace tensorferry
