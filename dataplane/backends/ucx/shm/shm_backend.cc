// Shared memory, through UCX's System V transport.

#include "base/status.h"
#include "base/text.h"
#include "dataplane/backends/ucx/backend.h"
#include "dataplane/transport/host_identity.h"
#include "dataplane/transport/ucx_variables.h"

namespace tensorferry {
namespace {

using enum UcxSetting::Strength;

constexpr int kShmQueueLength = 16;
// UCX's limit for a segment is 64 KiB. It frees half of a queue at a time.
constexpr ConnectionTuning kShmTuning = {
    .segment = 60 << 10, .gathers = true, .report_room_every = kShmQueueLength / 2};

class UcxShmBackend : public UcxBackend {
 public:
  UcxShmBackend(ProgressEngine& engine, std::shared_ptr<UcxContext> context)
      : UcxBackend(engine, kShmTuning), context_(std::move(context)) {}

  Capabilities capabilities() const override { return {.same_host = true}; }

  absl::StatusOr<OpenedConnection> Open(const LinkEnds& /*ends*/) override REQUIRES_ENGINE {
    // A peer that dies while writing can block a UCP worker's queue for good, so none is shared.
    absl::StatusOr<std::shared_ptr<UcxWorker>> worker = NewWorker(context_);
    if (worker.ok())
      return OpenedConnection{std::make_shared<UcxConnection>(*std::move(worker), tuning_)};
    return WithContext("no System V shared memory is to be had (see `ipcs -l`)", worker.status());
  }

 private:
  bool needs_same_version() const override { return true; }

  const std::shared_ptr<UcxContext> context_;
};

absl::StatusOr<std::unique_ptr<TransportBackend>> Create(ProgressEngine& engine,
                                                         const BackendOptions& /*options*/) {
  FERRY_RETURN_IF_ERROR(
      UcxBackend::CheckUsable(CheckUcxAllows({"sm", "shm", "mm", "sysv"}, "sysv")));
  const std::vector<UcxSetting> settings = {
      // Not cma, which can report success with the wrong bytes. Not posix, whose address is a file
      // descriptor: once its owner has closed it, a late peer would write into whatever came next.
      {"TLS", "sysv", kDerived},
      {"MM_ERROR_HANDLING", "y", kRequired},
      // Each end writes into the other's queue as if it had its own shape.
      {"MM_SEG_SIZE", absl::StrCat(kShmTuning.segment), kRequired},
      {"MM_FIFO_SIZE", absl::StrCat(kShmQueueLength), kRequired},
      {"MM_FIFO_ELEM_SIZE", "256", kRequired},
      // The queue's buffers and a spare, in one segment that the probe makes the peer map.
      {"MM_RX_BUFS_GROW", absl::StrCat(kShmQueueLength + 1), kDefault},
  };
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<UcxContext> context, UcxContext::Create(settings));
  return std::make_unique<UcxShmBackend>(engine, std::move(context));
}

void Diagnose(const HostSurvey& host, std::vector<Finding>& findings) {
  constexpr uint64_t kRoomySharedMemory = 32 << 20;
  constexpr uint64_t kRoomySegments = 1024;
  constexpr uint64_t kAsGoodAsUnlimited = uint64_t{1} << 50;
  if (!host.shared_memory) return;
  const auto [bytes, segments] = *host.shared_memory;
  findings.push_back(
      {"Shared memory",
       absl::StrCat("System V, ",
                    bytes > kAsGoodAsUnlimited ? "any size" : "up to " + FormatByteSize(bytes),
                    " in ", segments, " segments"),
       bytes >= kRoomySharedMemory && segments >= kRoomySegments
           ? ""
           : "each pair of workers takes 2 MiB in 4 segments; raise kernel.shmmax, shmall and "
             "shmmni"});
}

}  // namespace

extern const BackendFactory kUcxShmFactory = {.create = Create,
                                              .why_unreachable = WhyNotSameHost,
                                              .library = UcxBackend::Library,
                                              .diagnose = Diagnose};

}  // namespace tensorferry
