#include "dataplane/transport/path_choice.h"

#include "absl/strings/ascii.h"

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

static_assert(v1::TRANSPORT_SHM == static_cast<int>(Transport::kShm) &&
              v1::TRANSPORT_RDMA == static_cast<int>(Transport::kRdma) &&
              v1::TRANSPORT_TCP == static_cast<int>(Transport::kTcp) &&
              v1::TRANSPORT_LOCAL == static_cast<int>(Transport::kLocal));
static_assert(v1::GPU_PATH_CUDA_IPC == static_cast<int>(GpuPath::kCudaIpc) &&
              v1::GPU_PATH_GPUDIRECT == static_cast<int>(GpuPath::kGpuDirect) &&
              v1::GPU_PATH_STAGED == static_cast<int>(GpuPath::kStaged));

v1::BackendHello FindBackend(const v1::LinkHello& hello, std::string_view name) {
  for (const v1::BackendHello& backend : hello.backends()) {
    if (backend.name() == name) return backend;
  }
  v1::BackendHello none;
  none.set_unavailable("it has another back end for this transport (see TENSORFERRY_BACKEND)");
  return none;
}

// "on <worker>, <reason>", or empty without a reason.
std::string On(const v1::LinkHello& hello, const std::string& reason) {
  return reason.empty() ? "" : Printable(absl::StrCat("on ", hello.name(), ", ", reason));
}

Candidate Judge(const Transports::Entry& entry, const v1::LinkHello& ours,
                const v1::LinkHello& theirs) {
  if (const auto why_unreachable = entry.factory.why_unreachable) {
    if (std::string reason = why_unreachable(ours.host(), theirs.host()); !reason.empty())
      return {&entry, reason};
  }
  const v1::BackendHello here = FindBackend(ours, entry.name);
  const v1::BackendHello there = FindBackend(theirs, entry.name);
  if (!here.unavailable().empty()) return {&entry, On(ours, here.unavailable())};
  if (!there.unavailable().empty()) return {&entry, On(theirs, there.unavailable())};
  const absl::Status status =
      (*entry.backend)
          ->CanReach({ours.name(), here.description()}, {theirs.name(), there.description()});
  return {&entry, Printable(Std(status.message())), absl::IsUnavailable(status), here.description(),
          there.description()};
}

}  // namespace

absl::Status CheckSameProtocol(const v1::LinkHello& a, const v1::LinkHello& b) {
  if (a.protocol_version() == b.protocol_version()) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition, Printable(a.name()), " speaks link protocol ",
               a.protocol_version(), " and ", Printable(b.name()), " speaks ", b.protocol_version(),
               "; run the same Tensorferry release on both");
}

std::vector<Candidate> RankBackends(const Transports& transports, const v1::LinkHello& ours,
                                    const v1::LinkHello& theirs) {
  std::vector<Candidate> ranked;
  for (const Transports::Entry& entry : transports.entries()) {
    ranked.push_back(Judge(entry, ours, theirs));
  }
  return ranked;
}

Path WithGpuPath(Path path, std::string_view backend, const Capabilities& capabilities,
                 const v1::LinkHello& ours, const v1::LinkHello& theirs) {
  const auto with = [&](GpuPath gpu, std::string reason) {
    path.gpu = gpu;
    path.gpu_fallback_reason = std::move(reason);
    return path;
  };
  if (!ours.has_gpu()) return with(GpuPath::kNone, ours.why_no_gpu());
  if (capabilities.same_host) {
    return with(theirs.has_gpu() ? GpuPath::kCudaIpc : GpuPath::kStaged,
                On(theirs, theirs.why_no_gpu()));
  }
  if (!capabilities.remote_reads) {
    return with(GpuPath::kStaged,
                "the link is over " + absl::AsciiStrToUpper(Absl(NameOf(path.transport))));
  }
  return capabilities.why_no_gpudirect.empty()
             ? with(GpuPath::kGpuDirect,
                    On(theirs, FindBackend(theirs, backend).why_no_gpudirect()))
             : with(GpuPath::kStaged, On(ours, capabilities.why_no_gpudirect));
}

}  // namespace tensorferry
