#include "dataplane/transport/link_path.h"

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"

namespace tensorferry {

void LinkPath::Open(Path path, const Readers& readers) {
  path_ = std::move(path);
  readers_ = readers;
  noted_copying_ = false;
  meters().path_fallbacks += path_.fallback_reason.empty() ? 0 : 1;
  meters().staging_fallbacks += path_.gpu == GpuPath::kStaged ? 1 : 0;
}

std::optional<ReadMechanism> LinkPath::gpu_mechanism() const {
  if (path_.gpu == GpuPath::kCudaIpc) return ReadMechanism::kCudaIpc;
  if (path_.gpu == GpuPath::kGpuDirect) return ReadMechanism::kTransport;
  return std::nullopt;
}

absl::Status LinkPath::CheckMayStage() const {
  if (allow_staging_ || path_.gpu != GpuPath::kStaged) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition,
               "GPU memory would be staged through the host, which is not allowed: ",
               path_.gpu_fallback_reason);
}

void LinkPath::NoteStaging(const absl::Status& cause) {
  if (std::exchange(path_.gpu, GpuPath::kStaged) == GpuPath::kStaged) return;
  ++meters().staging_fallbacks;
  path_.gpu_fallback_reason = std::string(cause.message());
  Log(LogLevel::kWarning, "on the link to ", peer_,
      ", GPU memory falls back to staging: ", cause.message());
}

void LinkPath::NoteCopying(const absl::Status& cause) {
  if (std::exchange(noted_copying_, true)) return;
  ++meters().copy_fallbacks;
  const std::string remark =
      absl::StrCat("some memory is copied rather than read in place: ", cause.message());
  Log(LogLevel::kWarning, "on the link to ", peer_, ", ", remark);
  AppendRemark(path_.fallback_reason, remark);
}

}  // namespace tensorferry
