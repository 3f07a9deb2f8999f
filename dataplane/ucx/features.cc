#include "dataplane/ucx/features.h"

#include "dataplane/ucx/context.h"
#include "dataplane/ucx/pinner.h"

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

}  // namespace tensorferry
