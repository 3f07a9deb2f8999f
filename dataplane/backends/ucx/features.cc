#include "dataplane/backends/ucx/features.h"

#include <link.h>

#include <filesystem>
#include <set>

#include "absl/strings/str_join.h"

#include "base/status.h"
#include "dataplane/backends/ucx/context.h"
#include "dataplane/backends/ucx/environment.h"
#include "dataplane/backends/ucx/rdma/registrar.h"
#include "dataplane/hardware/pci_topology.h"

namespace tensorferry {
namespace {

bool HasCuda() {
  const auto context =
      UcxContext::Create({{"TLS", "self,cuda_copy", UcxSetting::Strength::kDerived}});
  ucp_context_attr_t attributes{};
  attributes.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
  return context.ok() && ucp_context_query((*context)->get(), &attributes) == UCS_OK &&
         (attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0;
}

}  // namespace

UcxFeatures QueryUcxFeatures() {
  return {.version = ucp_get_version_string(),
          .cuda = HasCuda(),
          .dmabuf = LoadedUcxVersion() >= UcxVersion{1, 14},
          .several_rails = LoadedUcxVersion() >= kUcxWithNewProtocols,
          .sees_unmapping = UcxSeesUnmapping()};
}

std::string WhyNoGpuDirect(const Gpu& gpu) {
  if (!UcxAllowsCuda()) return "UCX_TLS leaves out cuda_copy";
  if (!HasCuda()) return absl::StrCat("UCX ", ucp_get_version_string(), " has no CUDA support");
  if (LoadedUcxVersion() < kUcxWithNewProtocols) return "GPUDirect needs UCX 1.16 or later";
  if (UcxVariableIsOff("IB_GPU_DIRECT_RDMA")) return "UCX_IB_GPU_DIRECT_RDMA is off";
  if (HasPeerMemory() || gpu.exports_dmabuf()) return "";
  return "GPUDirect needs nvidia_peermem or dmabuf, and there is neither";
}

absl::Status CheckOnlyOneUcxIsLoaded() {
  std::set<std::string> copies;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* found) {
        // Python wheels bring their own under names like libucs-1a2b3c4d.so.0.
        const std::string name = std::filesystem::path(library->dlpi_name).filename();
        if (name.starts_with("libucs.") || name.starts_with("libucs-")) {
          static_cast<std::set<std::string>*>(found)->insert(library->dlpi_name);
        }
        return 0;
      },
      &copies);
  if (copies.size() <= 1) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition, "this process has loaded more than one UCX (",
               absl::StrJoin(copies, " and "), "); make its libraries use the same one");
}

}  // namespace tensorferry
