// The part of PyTorch's C interface that allocates. Like PyTorch, it reuses a freed block at once.

#include <cuda.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>

namespace {

struct Block {
  CUdeviceptr address;
  int64_t size;
};

std::mutex mutex;
std::multimap<int64_t, Block*>& Cache() {
  static auto* const cache = new std::multimap<int64_t, Block*>;
  return *cache;
}

}  // namespace

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

std::atomic<int64_t> simulated_torch_allocated = 0;  // In bytes, for tests.

int32_t aoti_torch_dtype_uint8() { return 0; }
int32_t aoti_torch_device_type_cuda() { return 1; }
int32_t aoti_torch_create_cuda_stream_guard(void* /*stream*/, int32_t /*gpu*/, void** /*guard*/) {
  return 0;
}
int32_t aoti_torch_delete_cuda_stream_guard(void* /*guard*/) { return 0; }

int32_t aoti_torch_empty_strided(int64_t /*rank*/, const int64_t* shape, const int64_t* /*strides*/,
                                 int32_t /*dtype*/, int32_t /*type*/, int32_t /*gpu*/,
                                 Block** tensor) {
  const std::lock_guard lock(mutex);
  CUdeviceptr address = 0;
  if (const auto cached = Cache().extract(shape[0])) {
    *tensor = cached.mapped();
  } else if (cuMemAlloc(&address, shape[0]) == CUDA_SUCCESS) {
    *tensor = new Block{address, shape[0]};
  } else {
    return 1;
  }
  simulated_torch_allocated += shape[0];
  return 0;
}

int32_t aoti_torch_get_data_ptr(Block* tensor, CUdeviceptr* address) {
  return *address = tensor->address, 0;
}

int32_t aoti_torch_delete_tensor_object(Block* tensor) {
  const std::lock_guard lock(mutex);
  simulated_torch_allocated -= tensor->size;
  Cache().emplace(tensor->size, tensor);
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
#pragma GCC visibility pop
