#include "dataplane/transport/backend.h"

namespace tensorferry {

#define FERRY_BACKEND(name, kind, factory) extern const BackendFactory factory;
#include "dataplane/backends/list.inc"
#undef FERRY_BACKEND

std::span<const RegisteredBackend> RegisteredBackends() {
  static constexpr RegisteredBackend kAll[] = {
#define FERRY_BACKEND(name, kind, factory) {name, Transport::kind, factory},
#include "dataplane/backends/list.inc"
#undef FERRY_BACKEND
  };
  return kAll;
}

}  // namespace tensorferry
