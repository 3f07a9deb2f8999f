// Takes results on a GPU from PyTorch's allocator, so that the process has one cache rather than
// two which cannot use each other's memory. It calls PyTorch's stable C interface, which needs
// neither the GIL nor PyTorch's headers.

#include <dlfcn.h>

#include <optional>

#include "base/clock.h"
#include "base/mutex.h"
#include "base/status.h"
#include "base/text.h"
#include "devices/gpu.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"

namespace tensorferry::python {
namespace {

// Those that can fail return 0 if they did not.
struct TorchFunctions {
  int32_t (*uint8)();
  int32_t (*cuda)();
  int32_t (*use_stream)(void* stream, int32_t gpu, void** guard);
  int32_t (*restore_stream)(void* guard);
  int32_t (*empty)(int64_t rank, const int64_t* shape, const int64_t* strides, int32_t dtype,
                   int32_t device_type, int32_t gpu, void** tensor);
  int32_t (*data)(void* tensor, void** address);
  int32_t (*release)(void* tensor);
};

// Nothing until the program has imported a PyTorch with CUDA.
std::optional<TorchFunctions> FindTorch() {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return std::nullopt;
  const auto find = [library]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
  };
  TorchFunctions torch{};
  const bool found = find(torch.uint8, "aoti_torch_dtype_uint8") &&
                     find(torch.cuda, "aoti_torch_device_type_cuda") &&
                     find(torch.use_stream, "aoti_torch_create_cuda_stream_guard") &&
                     find(torch.restore_stream, "aoti_torch_delete_cuda_stream_guard") &&
                     find(torch.empty, "aoti_torch_empty_strided") &&
                     find(torch.data, "aoti_torch_get_data_ptr") &&
                     find(torch.release, "aoti_torch_delete_tensor_object");
  return found ? std::optional(torch) : std::nullopt;
}

// Our threads outlive PyTorch's allocator, so their calls end when Python begins to exit.
struct TorchCalls {
  Mutex mutex;
  bool ended ABSL_GUARDED_BY(mutex) = false;
  int running ABSL_GUARDED_BY(mutex) = 0;
  CondVar idle;
  const ForkGuard fork_guard;
};

TorchCalls& TheTorchCalls() {
  static auto* const calls = new TorchCalls;
  return *calls;
}

// Empty if PyTorch must not be called.
Guard<TorchCalls> BeginTorchCall() {
  TorchCalls& calls = TheTorchCalls();
  if (calls.fork_guard.forked()) return {};
  const MutexLock lock(calls.mutex);
  if (calls.ended) return {};
  ++calls.running;
  return Guard<TorchCalls>([&calls] {
    const MutexLock end_lock(calls.mutex);
    if (--calls.running == 0) calls.idle.NotifyAll();
  });
}

void EndTorchCalls() {
  TorchCalls& calls = TheTorchCalls();
  if (calls.fork_guard.forked()) return;
  const MutexLock lock(calls.mutex);
  calls.ended = true;
  calls.idle.WaitUntil(
      calls.mutex, Now() + std::chrono::seconds(5),
      [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(calls.mutex) { return calls.running == 0; });
}

absl::StatusOr<MemoryOwner> AllocateFromTorch(int gpu, void* stream, size_t size) {
  const Guard<TorchCalls> call = BeginTorchCall();
  const std::optional<TorchFunctions> torch = call ? FindTorch() : std::nullopt;
  void* guard = nullptr;
  // This fails if PyTorch cannot use the driver, in which case it has no cache.
  if (!torch || torch->use_stream(stream, gpu, &guard) != 0) return nullptr;
  const int64_t length = std::max<int64_t>(static_cast<int64_t>(size), 1);
  const int64_t stride = 1;
  void* tensor = nullptr;
  const int32_t result =
      torch->empty(1, &length, &stride, torch->uint8(), torch->cuda(), gpu, &tensor);
  torch->restore_stream(guard);
  if (result != 0) {
    return Error(absl::StatusCode::kResourceExhausted, "PyTorch cannot allocate ",
                 FormatByteSize(size));
  }
  void* address = nullptr;
  torch->data(tensor, &address);
  return MemoryOwner(address, [release = torch->release, tensor](void*) {
    if (const Guard<TorchCalls> last_call = BeginTorchCall()) release(tensor);
  });
}

}  // namespace

void UseTorchAllocator() {
  TheTorchCalls();  // Before any fork.
  program_allocator = &AllocateFromTorch;
  nb::module_::import_("atexit").attr("register")(
      nb::cpp_function([] { WithoutGil(EndTorchCalls); }));
}

}  // namespace tensorferry::python
