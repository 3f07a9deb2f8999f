#include "control/rpc/connect_hook.h"

#include <grpc/support/sync.h>

#include <type_traits>

namespace tensorferry {
namespace {

// SetSocketMutator is public, but gRPC does not install the header of its argument. These have the
// layout of grpc_socket_mutator and its table of functions.
struct Mutator;

struct MutatorCalls {
  bool (*mutate)(int socket, Mutator* self);
  int (*compare)(Mutator* a, Mutator* b);
  void (*destroy)(Mutator* self);
  void* mutate_with_usage;  // If null, gRPC calls the first.
};

struct Mutator {
  const MutatorCalls* calls;
  gpr_refcount references;
  std::function<bool(int)>* hook;  // Ours, after gRPC's part.
};
static_assert(std::is_standard_layout_v<Mutator>);

constexpr MutatorCalls kCalls = {
    [](int socket, Mutator* self) { return (*self->hook)(socket); },
    [](Mutator* a, Mutator* b) { return std::less()(a, b) ? -1 : static_cast<int>(a != b); },
    [](Mutator* self) {
      delete self->hook;
      delete self;
    },
    nullptr};

}  // namespace

void SetConnectHook(grpc::ChannelArguments& arguments, std::function<bool(int socket)> hook) {
  auto* mutator = new Mutator{&kCalls, {}, new std::function(std::move(hook))};
  gpr_ref_init(&mutator->references, 1);
  arguments.SetSocketMutator(reinterpret_cast<grpc_socket_mutator*>(mutator));
}

}  // namespace tensorferry
