#pragma once

#include "tests/conformance/harness.h"
#include "tests/cuda/gpu_data.h"

namespace tensorferry {

inline constexpr absl::Duration kAWhile = absl::Milliseconds(100);

inline TensorGroup BlocksOf(const GpuData& memory, int64_t block) {
  const auto count = static_cast<int64_t>(memory.size()) / block;
  return {{"", memory.OnGpu({memory.data(), {count, block}})}};
}

// Tests that place their own tensors.
class OnGpu : public Conformance {
 protected:
  OnGpu() { worker_options_.eager_limit = WorkerOptions().eager_limit; }

  Session& plain() { return session(); }

  // As a program does that has used its GPU before its worker starts. Call it first.
  static void UseGpu() { const CurrentGpu current(0); }

  // What the link should use. Over RDMA that depends on the host, so whoever set it up says.
  static GpuPath ExpectedPath() {
    if (GetParam().transport == Transport::kShm) return GpuPath::kCudaIpc;
    const bool direct = GetParam().transport == Transport::kRdma &&
                        std::getenv("TENSORFERRY_TEST_GPUDIRECT") != nullptr;
    return direct ? GpuPath::kGpuDirect : GpuPath::kStaged;
  }

  absl::Status Send(const TensorView& view, const char* to, const char* name = "x") {
    return plain().Send(name, view, {.to = to}).Wait();
  }
  absl::Status Recv(const TensorView& view, const char* source, const char* name = "x") {
    return plain().Recv(name, view, {.source = source}).Wait().status();
  }
};

#define SKIP_UNLESS_CUDA_IPC() \
  if (ExpectedPath() != GpuPath::kCudaIpc) GTEST_SKIP() << "only CUDA IPC maps a peer's memory"

#define SKIP_IF_STAGED() \
  if (ExpectedPath() == GpuPath::kStaged) GTEST_SKIP() << "this link has no direct path"

}  // namespace tensorferry
