#include "dataplane/transport/path_choice.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/status.h"
#include "base/system.h"
#include "base/text.h"
#include "dataplane/backends/ucx/context.h"

namespace tensorferry {
namespace {

static_assert(v1::TRANSPORT_SHM == static_cast<int>(Transport::kShm) &&
              v1::TRANSPORT_RDMA == static_cast<int>(Transport::kRdma) &&
              v1::TRANSPORT_TCP == static_cast<int>(Transport::kTcp) &&
              v1::TRANSPORT_LOCAL == static_cast<int>(Transport::kLocal));
static_assert(v1::GPU_PATH_CUDA_IPC == static_cast<int>(GpuPath::kCudaIpc) &&
              v1::GPU_PATH_GPUDIRECT == static_cast<int>(GpuPath::kGpuDirect) &&
              v1::GPU_PATH_STAGED == static_cast<int>(GpuPath::kStaged));

uint64_t NamespaceId(const char* path) {
  struct stat info {};
  return stat(path, &info) == 0 ? info.st_ino : 0;
}

UcxVersion UcxOf(const v1::LinkHello& hello) { return {hello.ucx_major(), hello.ucx_minor()}; }

std::string DescribeUcx(const v1::LinkHello& a, const v1::LinkHello& b) {
  return absl::StrCat(a.name(), " has UCX ", a.ucx_major(), ".", a.ucx_minor(), " and ", b.name(),
                      " has UCX ", b.ucx_major(), ".", b.ucx_minor());
}

v1::TransportSupport SupportOf(const v1::LinkHello& hello, Transport transport) {
  for (const v1::TransportSupport& support : hello.transports()) {
    if (support.transport() == static_cast<v1::Transport>(transport)) return support;
  }
  v1::TransportSupport none;
  none.set_unavailable("it does not know this transport");
  return none;
}

std::string WhyNotSharedMemory(const v1::LinkHello& a, const v1::LinkHello& b) {
  const v1::HostIdentity& x = a.host();
  const v1::HostIdentity& y = b.host();
  if (x.boot_id() != y.boot_id()) return "the workers are on different hosts";
  if (x.ipc_namespace() != y.ipc_namespace()) return "the workers are in different IPC namespaces";
  if (x.pid_namespace() != y.pid_namespace()) return "the workers are in different PID namespaces";
  if (x.network_namespace() != y.network_namespace()) {
    return "the workers are in different network namespaces, so one could not wake the other";
  }
  if (x.user() != y.user()) return "the workers run as different users";
  return UcxOf(a) == UcxOf(b) ? "" : DescribeUcx(a, b);
}

std::string WhyNot(Transport transport, const v1::LinkHello& a, const v1::LinkHello& b) {
  if (transport == Transport::kShm) {
    if (std::string reason = WhyNotSharedMemory(a, b); !reason.empty()) return reason;
  }
  const v1::TransportSupport x = SupportOf(a, transport);
  const v1::TransportSupport y = SupportOf(b, transport);
  if (!x.unavailable().empty()) return absl::StrCat("on ", a.name(), ", ", x.unavailable());
  if (!y.unavailable().empty()) return absl::StrCat("on ", b.name(), ", ", y.unavailable());
  if (x.segment_size() == y.segment_size()) return "";
  // The larger segments would crash the other end.
  return absl::StrCat(a.name(), " uses segments of ", x.segment_size(), " bytes and ", b.name(),
                      " of ", y.segment_size());
}

}  // namespace

v1::HostIdentity ThisHost() {
  v1::HostIdentity host;
  host.set_boot_id(ReadLine("/proc/sys/kernel/random/boot_id"));
  host.set_ipc_namespace(NamespaceId("/proc/thread-self/ns/ipc"));
  host.set_pid_namespace(NamespaceId("/proc/thread-self/ns/pid"));
  host.set_network_namespace(NamespaceId("/proc/thread-self/ns/net"));
  host.set_user(geteuid());
  return host;
}

absl::Status CheckSameProtocol(const v1::LinkHello& a, const v1::LinkHello& b) {
  if (a.protocol_version() == b.protocol_version()) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition, Printable(a.name()), " speaks link protocol ",
               a.protocol_version(), " and ", Printable(b.name()), " speaks ", b.protocol_version(),
               "; run the same Tensorferry release on both");
}

absl::Status CheckCompatible(const v1::LinkHello& a, const v1::LinkHello& b) {
  FERRY_RETURN_IF_ERROR(CheckSameProtocol(a, b));
  if (UcxOf(a) != UcxOf(b) && std::min(UcxOf(a), UcxOf(b)) < kUcxWithNewProtocols) {
    return Error(absl::StatusCode::kFailedPrecondition, DescribeUcx(a, b),
                 ", which do not work together; use the same UCX on both");
  }
  return absl::OkStatus();
}

std::vector<Candidate> RankTransports(const v1::LinkHello& a, const v1::LinkHello& b) {
  std::vector<Candidate> ranked;
  for (Transport transport : {Transport::kShm, Transport::kRdma, Transport::kTcp}) {
    ranked.push_back({transport, WhyNot(transport, a, b)});
  }
  return ranked;
}

Path WithGpuPath(Path path, const v1::LinkHello& ours, const v1::LinkHello& theirs) {
  const auto with = [&](GpuPath gpu, std::string reason) {
    path.gpu = gpu;
    path.gpu_fallback_reason = std::move(reason);
    return path;
  };
  const auto on = [](const v1::LinkHello& hello, const std::string& reason) {
    return reason.empty() ? "" : Printable(absl::StrCat("on ", hello.name(), ", ", reason));
  };
  if (!ours.gpu().present()) return with(GpuPath::kNone, ours.gpu().why_absent());
  if (path.transport == Transport::kTcp) return with(GpuPath::kStaged, "the link is over TCP");
  if (path.transport != Transport::kRdma) {
    return theirs.gpu().present() ? with(GpuPath::kCudaIpc, "")
                                  : with(GpuPath::kStaged, on(theirs, theirs.gpu().why_absent()));
  }
  return ours.gpu().why_no_gpudirect().empty()
             ? with(GpuPath::kGpuDirect, on(theirs, theirs.gpu().why_no_gpudirect()))
             : with(GpuPath::kStaged, on(ours, ours.gpu().why_no_gpudirect()));
}

}  // namespace tensorferry
