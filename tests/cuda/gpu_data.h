// GPU memory and streams as a user's program has them: straight from the driver.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <set>

#include "tests/simulated_cuda/controls.h"
#include "tests/support/data.h"

#define FERRY_TEST_QUOTE(text) #text
// Calls the driver, and gives its result.
#define TRY_CUDA(function, ...)                                                                 \
  reinterpret_cast<decltype(&function)>(::tensorferry::CudaSymbol(FERRY_TEST_QUOTE(function)))( \
      __VA_ARGS__)
// The same, but it throws if that fails.
#define CALL_CUDA(function, ...) \
  ::tensorferry::CheckCuda(#function, TRY_CUDA(function, __VA_ARGS__))

namespace tensorferry {

void* CudaSymbol(const char* name);
void CheckCuda(const char* function, CUresult result);

// Null on a real driver.
simulated::Controls* Simulation();

#define SKIP_UNLESS_SIMULATED()                                   \
  if (Simulation() == nullptr)                                    \
  GTEST_SKIP() << "only the simulated driver can be watched and " \
                  "broken"

// 1, or 0 on a host with one GPU.
int SecondGpu();

class CurrentGpu {
 public:
  explicit CurrentGpu(int gpu);
  ~CurrentGpu();
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
};

class GpuData {
 public:
  // Virtual memory comes in segments, as PyTorch's expandable ones do, with addresses to spare.
  enum Allocator { kPlain, kStreamOrdered, kVirtual, kVirtualUnexportable };
  static constexpr size_t kSegment = 2 << 20;

  explicit GpuData(size_t size, int gpu = 0, Allocator allocator = kPlain);
  explicit GpuData(const Data& contents, int gpu = 0, Allocator allocator = kPlain);
  ~GpuData();
  GpuData(const GpuData&) = delete;
  GpuData& operator=(const GpuData&) = delete;

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }
  TensorView view() const { return OnGpu({data_, {static_cast<int64_t>(size_)}}); }
  TensorView OnGpu(TensorView view) const;

  // These wait for nothing but the default stream.
  void Write(const void* from) const;
  Data Read() const;

  // For virtual memory. Mapping a segment again gives it new memory.
  void Unmap(size_t segment);
  void Map(size_t segment);

 private:
  uint8_t* data_ = nullptr;
  size_t size_;
  int gpu_;
  Allocator allocator_;
  std::set<size_t> segments_;
};

Data Download(const TensorView& on_gpu);

// A stream that is busy, as with a long kernel, until it is released.
class HeldStream {
 public:
  enum Which { kNew, kDefault };

  explicit HeldStream(int gpu = 0, Which which = kNew);
  ~HeldStream();
  HeldStream(const HeldStream&) = delete;
  HeldStream& operator=(const HeldStream&) = delete;

  CUstream get() const { return stream_; }
  void QueueCopy(const TensorView& from, const TensorView& to) const;
  void Release() const;
  void Finish() const;

 private:
  int gpu_;
  CUstream stream_ = nullptr;
  void* flag_ = nullptr;
};

// A graph capture on GPU 0, in the mode that PyTorch uses. This thread must end it.
class Capture {
 public:
  Capture();

  CUstream stream() const { return stream_; }
  // Whether it was still valid.
  bool End() const;

 private:
  const CurrentGpu current_{0};
  CUstream stream_ = nullptr;
};

}  // namespace tensorferry
