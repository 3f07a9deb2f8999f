// The rules of the simulated driver, checked against whichever driver is loaded. The library relies
// on some of them, and those must hold. The others assume the worst: a real driver that is more
// lenient skips the test, and says so.

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <future>

#include "tests/cuda/on_gpu.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

constexpr size_t kRuleBlock = 4 << 20;
constexpr char kEmptyKernel[] =
    ".version 6.4\n.target sm_70\n.address_size 64\n.visible .entry empty()\n{\nret;\n}\n";

#define EXPECT_UNLESS_LENIENT(condition)                                   \
  if (const bool holds = (condition); !holds && Simulation() == nullptr) { \
    GTEST_SKIP() << "this driver is more lenient than the simulated one";  \
  } else                                                                   \
    EXPECT_TRUE(holds)

CUdeviceptr At(const GpuData& memory, size_t offset = 0) {
  return reinterpret_cast<CUdeviceptr>(memory.data() + offset);
}

template <typename T>
T AttributeOf(CUdeviceptr address, CUpointer_attribute attribute) {
  T value{};
  void* place = &value;
  CALL_CUDA(cuPointerGetAttributes, 1, &attribute, &place, address);
  return value;
}

// Runs `call` on another thread, in the capture mode that the library uses unless told otherwise.
std::future<void> OnAnotherThread(std::function<void()> call,
                                  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED) {
  return std::async(std::launch::async, [call = std::move(call), mode]() mutable {
    const CurrentGpu current(0);
    CALL_CUDA(cuThreadExchangeStreamCaptureMode, &mode);
    call();
  });
}

// Has a child process export memory, and free and allocate it again. Make it before this process
// uses CUDA.
class Exporter {
 public:
  Exporter() {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) != 0) std::abort();
    child_ = fork();
    socket_ = ends[child_ == 0 ? 0 : 1];
    close(ends[child_ == 0 ? 1 : 0]);
    if (child_ != 0) return;
    std::optional<GpuData> memory;
    for (char asked = 0; read(socket_, &asked, 1) == 1;) {
      const CurrentGpu current(0);
      CUipcMemHandle handle{};
      CALL_CUDA(cuIpcGetMemHandle, &handle, At(memory.emplace(kRuleBlock)));
      if (write(socket_, &handle, sizeof(handle)) < 0) break;
    }
    _exit(0);
  }
  ~Exporter() {
    close(socket_);
    waitpid(child_, nullptr, 0);
  }
  Exporter(const Exporter&) = delete;
  Exporter& operator=(const Exporter&) = delete;

  CUipcMemHandle ExportAnew() const {
    CUipcMemHandle handle{};
    EXPECT_EQ(write(socket_, "", 1), 1);
    EXPECT_EQ(read(socket_, &handle, sizeof(handle)), sizeof(handle));
    return handle;
  }

 private:
  pid_t child_;
  int socket_;
};

CUresult Open(const CUipcMemHandle& handle, CUdeviceptr& address) {
  return TRY_CUDA(cuIpcOpenMemHandle, &address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
}

class DriverRules : public testing::Test {
 protected:
  DriverRules() {
    CALL_CUDA(cuStreamCreateWithPriority, &stream_, CU_STREAM_NON_BLOCKING, -1);
    CALL_CUDA(cuEventCreate, &event_, CU_EVENT_DISABLE_TIMING);
  }

  static CUdeviceptr Allocate(size_t size = kRuleBlock) {
    CUdeviceptr address = 0;
    CALL_CUDA(cuMemAlloc, &address, size);
    return address;
  }

  static void LoadKernel() {
    CUmodule module = nullptr;
    CUfunction kernel = nullptr;
    CALL_CUDA(cuModuleLoadData, &module, kEmptyKernel);
    CALL_CUDA(cuModuleGetFunction, &kernel, module, "empty");
  }

  void CopyAndPoll(CUdeviceptr block) const {
    CALL_CUDA(cuMemcpyAsync, block, block + 1024, 1024, stream_);
    CALL_CUDA(cuEventRecord, event_, stream_);
    EXPECT_TRUE(Eventually([&] { return TRY_CUDA(cuEventQuery, event_) == CUDA_SUCCESS; }));
  }

  // A call that is expected to end gets longer, so that a slow host fails nothing.
  static bool WaitsForOtherStreams(std::function<void()> call, std::chrono::milliseconds limit) {
    const HeldStream held;
    const std::future<void> done = OnAnotherThread(std::move(call));
    const bool waits = done.wait_for(limit) == std::future_status::timeout;
    held.Release();
    return waits;
  }

  static bool WaitsForAFree(std::function<void()> call, std::chrono::milliseconds limit) {
    const CUdeviceptr block = Allocate();
    const HeldStream held;
    const std::future<void> freed = OnAnotherThread([&] { CALL_CUDA(cuMemFree, block); });
    freed.wait_for(300ms);
    const std::future<void> done = OnAnotherThread(std::move(call));
    const bool waits = done.wait_for(limit) == std::future_status::timeout;
    held.Release();
    return waits;
  }

  static bool SpoilsACapture(std::function<void()> call,
                             CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED) {
    const Capture capture;
    OnAnotherThread(std::move(call), mode).get();
    return !capture.End();
  }

  const Exporter exporter_;
  const CurrentGpu current_{0};
  CUstream stream_ = nullptr;
  CUevent event_ = nullptr;
};

TEST_F(DriverRules, FreeingWaitsForEveryStream) {
  for (const size_t size : {size_t{64}, kRuleBlock}) {
    Allocate(size);  // So that a small block does not lie alone in its page.
    const CUdeviceptr block = Allocate(size);
    EXPECT_TRUE(WaitsForOtherStreams([&] { CALL_CUDA(cuMemFree, block); }, 300ms)) << size;
  }
}

TEST_F(DriverRules, CopyingAndAllocatingWaitForNoOtherStream) {
  const CUdeviceptr block = Allocate();
  void* pinned = nullptr;
  EXPECT_FALSE(WaitsForOtherStreams([&] { CopyAndPoll(block); }, 5s));
  EXPECT_FALSE(WaitsForOtherStreams([] { Allocate(); }, 5s));
  EXPECT_FALSE(
      WaitsForOtherStreams([&] { CALL_CUDA(cuMemHostAlloc, &pinned, kRuleBlock, 0); }, 5s));
}

TEST_F(DriverRules, LoadingWaitsForEveryStream) {
  EXPECT_UNLESS_LENIENT(WaitsForOtherStreams(LoadKernel, 1s));
}

TEST_F(DriverRules, UnmappingWaitsForEveryStream) {
  GpuData memory(GpuData::kSegment, 0, GpuData::kVirtual);
  EXPECT_UNLESS_LENIENT(WaitsForOtherStreams([&] { memory.Unmap(0); }, 300ms));
}

TEST_F(DriverRules, FreeThatWaitsHoldsUpOtherThreadsCopies) {
  const CUdeviceptr block = Allocate();
  EXPECT_UNLESS_LENIENT(WaitsForAFree([&] { CopyAndPoll(block); }, 300ms));
}

TEST_F(DriverRules, FreeThatWaitsHoldsUpNoQueryAboutMemory) {
  const CUdeviceptr block = Allocate();
  const GpuData memory(GpuData::kSegment, 0, GpuData::kVirtual);
  const auto ask = [&] {
    CUipcMemHandle handle{};
    size_t size = 0;
    AttributeOf<uint64_t>(block, CU_POINTER_ATTRIBUTE_BUFFER_ID);
    CALL_CUDA(cuMemGetAddressRange, nullptr, &size, At(memory));
    CALL_CUDA(cuIpcGetMemHandle, &handle, block);
  };
  EXPECT_FALSE(WaitsForAFree(ask, 5s));
}

TEST_F(DriverRules, WaitingForTheWholeContextSpoilsACapture) {
  EXPECT_TRUE(SpoilsACapture([] { TRY_CUDA(cuCtxSynchronize); }));
  const auto record =
      reinterpret_cast<CUresult (*)(CUcontext, CUevent)>(CudaSymbol("cuCtxRecordEvent"));
  if (record == nullptr) GTEST_SKIP() << "this driver is older than CUDA 12.5";
  CUcontext context = nullptr;
  CALL_CUDA(cuCtxGetCurrent, &context);
  EXPECT_TRUE(SpoilsACapture([&] { record(context, event_); }));
}

TEST_F(DriverRules, AllocatingInTheDefaultModeSpoilsACapture) {
  CUdeviceptr address = 0;
  EXPECT_UNLESS_LENIENT(SpoilsACapture([&] { TRY_CUDA(cuMemAlloc, &address, kRuleBlock); },
                                       CU_STREAM_CAPTURE_MODE_GLOBAL));
}

TEST_F(DriverRules, TheLibrarysCallsInTheRelaxedModeSpoilNoCapture) {
  const CUdeviceptr block = Allocate();
  GpuData memory(GpuData::kSegment, 0, GpuData::kVirtual);
  EXPECT_FALSE(SpoilsACapture([] { CALL_CUDA(cuMemFree, Allocate()); }));
  EXPECT_FALSE(SpoilsACapture([&] { memory.Unmap(0), memory.Map(0); }));
  EXPECT_FALSE(SpoilsACapture([&] { CopyAndPoll(block); }));
  EXPECT_FALSE(SpoilsACapture(LoadKernel));
  EXPECT_FALSE(SpoilsACapture([&] {
    void* pinned = nullptr;
    CALL_CUDA(cuMemHostAlloc, &pinned, kRuleBlock, 0);
    CALL_CUDA(cuMemFreeHost, pinned);
  }));
  EXPECT_FALSE(SpoilsACapture([&] {
    CALL_CUDA(cuStreamSynchronize, stream_);
    CALL_CUDA(cuStreamQuery, CU_STREAM_LEGACY);
    CALL_CUDA(cuEventRecord, event_, CU_STREAM_LEGACY);
  }));
}

TEST_F(DriverRules, CapturingStreamMayGetAnEventButNotAQuery) {
  const Capture recorded;
  OnAnotherThread([&] { CALL_CUDA(cuEventRecord, event_, recorded.stream()); }).get();
  CALL_CUDA(cuEventDestroy, event_);
  ASSERT_TRUE(recorded.End());
  const Capture queried;
  OnAnotherThread([&] { TRY_CUDA(cuStreamQuery, queried.stream()); }).get();
  EXPECT_UNLESS_LENIENT(!queried.End());
}

TEST_F(DriverRules, RangeOfVirtualMemoryIsItsReservation) {
  GpuData memory(2 * GpuData::kSegment, 0, GpuData::kVirtual);
  const CUdeviceptr second = At(memory, GpuData::kSegment);
  EXPECT_EQ(AttributeOf<CUdeviceptr>(second, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR), At(memory));
  EXPECT_GT(AttributeOf<size_t>(second, CU_POINTER_ATTRIBUTE_RANGE_SIZE), memory.size());
  CUdeviceptr start = 0;
  size_t size = 0;
  CALL_CUDA(cuMemGetAddressRange, &start, &size, second + 1);
  EXPECT_EQ(start, second);
  EXPECT_EQ(size, GpuData::kSegment);
  memory.Unmap(1);
  EXPECT_NE(TRY_CUDA(cuMemGetAddressRange, &start, &size, second), CUDA_SUCCESS);
}

TEST_F(DriverRules, AttributesTellTheKindsOfMemoryApart) {
  for (const auto allocator : {GpuData::kPlain, GpuData::kStreamOrdered, GpuData::kVirtual,
                               GpuData::kVirtualUnexportable}) {
    SCOPED_TRACE(allocator);
    const GpuData memory(kRuleBlock, 0, allocator);
    const auto has = [&](CUpointer_attribute which) {
      return AttributeOf<uint64_t>(At(memory), which) != 0;
    };
    EXPECT_EQ(has(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE), allocator == GpuData::kPlain);
    EXPECT_EQ(has(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE), allocator == GpuData::kStreamOrdered);
    EXPECT_EQ(has(CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES), allocator == GpuData::kVirtual);
  }
}

TEST_F(DriverRules, BufferIdsAreNeverUsedAgain) {
  std::set<uint64_t> ids;
  GpuData memory(2 * GpuData::kSegment, 0, GpuData::kVirtual);
  const auto is_new = [&](CUdeviceptr address) {
    return ids.insert(AttributeOf<uint64_t>(address, CU_POINTER_ATTRIBUTE_BUFFER_ID)).second;
  };
  EXPECT_TRUE(is_new(At(memory, GpuData::kSegment)));
  for (int i = 0; i < 3; ++i) {
    EXPECT_TRUE(is_new(At(GpuData(kRuleBlock))));
    EXPECT_TRUE(is_new(At(memory)));
    memory.Unmap(0);
    memory.Map(0);
  }
}

TEST_F(DriverRules, ProcessCannotOpenItsOwnHandle) {
  CUipcMemHandle handle{};
  CUdeviceptr address = 0;
  CALL_CUDA(cuIpcGetMemHandle, &handle, Allocate());
  EXPECT_UNLESS_LENIENT(Open(handle, address) != CUDA_SUCCESS);
}

TEST_F(DriverRules, PeerAccessIsEnabledOnceAndOnlyWhereItIsPossible) {
  if (SecondGpu() == 0) GTEST_SKIP() << "this host has one GPU";
  CUcontext other = nullptr;
  int can = 0;
  CALL_CUDA(cuDevicePrimaryCtxRetain, &other, 1);
  CALL_CUDA(cuDeviceCanAccessPeer, &can, 0, 1);
  ASSERT_EQ(TRY_CUDA(cuCtxEnablePeerAccess, other, 0) == CUDA_SUCCESS, can != 0);
  if (can != 0) {
    EXPECT_EQ(TRY_CUDA(cuCtxEnablePeerAccess, other, 0), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  }
}

TEST_F(DriverRules, OpeningAPeersMemoryWaitsForNoStreamAndSpoilsNoCapture) {
  const CUipcMemHandle handle = exporter_.ExportAnew();
  CUdeviceptr address = 0;
  const auto open = [&] { CheckCuda("open", Open(handle, address)); };
  const auto close = [&] { CALL_CUDA(cuIpcCloseMemHandle, address); };
  EXPECT_FALSE(WaitsForOtherStreams(open, 5s));
  EXPECT_FALSE(SpoilsACapture(close));
  EXPECT_FALSE(SpoilsACapture(open));
}

TEST_F(DriverRules, ClosingAPeersMemoryWaitsForEveryStream) {
  CUdeviceptr address = 0;
  CheckCuda("open", Open(exporter_.ExportAnew(), address));
  EXPECT_UNLESS_LENIENT(
      WaitsForOtherStreams([&] { CALL_CUDA(cuIpcCloseMemHandle, address); }, 300ms));
}

TEST_F(DriverRules, MappingOfFreedMemoryIsInTheWayOfItsSuccessor) {
  CUdeviceptr address = 0;
  CheckCuda("open", Open(exporter_.ExportAnew(), address));
  const CUresult result = Open(exporter_.ExportAnew(), address);
  ASSERT_THAT(result, testing::AnyOf(CUDA_SUCCESS, CUDA_ERROR_ALREADY_MAPPED));
  EXPECT_UNLESS_LENIENT(result == CUDA_ERROR_ALREADY_MAPPED);
}

}  // namespace
}  // namespace tensorferry
