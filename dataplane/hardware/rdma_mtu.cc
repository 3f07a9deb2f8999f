#include "dataplane/hardware/rdma_mtu.h"

#include <dlfcn.h>

#include <infiniband/verbs.h>

namespace tensorferry {
namespace {

// Opened at run time: linking it would force this host's rdma-core on a UCX that brings its own.
template <typename Function>
Function* Verb(const char* name) {
  static void* const library = dlopen("libibverbs.so.1", RTLD_NOW);
  return library == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(library, name));
}

std::optional<int> QueryMtu(ibv_device* device, int port) {
  ibv_context* context = Verb<decltype(ibv_open_device)>("ibv_open_device")(device);
  if (context == nullptr) return std::nullopt;
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the query fills it.
  ibv_port_attr attributes{};
  const int error = Verb<int(ibv_context*, uint8_t, ibv_port_attr*)>("ibv_query_port")(
      context, port, &attributes);
  Verb<decltype(ibv_close_device)>("ibv_close_device")(context);
  return error == 0 ? std::optional(128 << attributes.active_mtu) : std::nullopt;
}

}  // namespace

std::optional<int> ActiveMtu(const RdmaPort& port) {
  auto* list_devices = Verb<ibv_device**(int*)>("ibv_get_device_list");
  ibv_device** devices = list_devices == nullptr ? nullptr : list_devices(nullptr);
  if (devices == nullptr) return std::nullopt;
  std::optional<int> mtu;
  for (ibv_device** device = devices; *device != nullptr; ++device) {
    if (port.device == (*device)->name) mtu = QueryMtu(*device, port.number);
  }
  Verb<decltype(ibv_free_device_list)>("ibv_free_device_list")(devices);
  return mtu;
}

}  // namespace tensorferry
