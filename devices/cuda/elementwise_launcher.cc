#include "devices/cuda/elementwise_launcher.h"

#include <algorithm>

#include "devices/cuda/elementwise_kernel.h"

namespace tensorferry {
namespace {

constexpr char kElementwiseKernelPtx[] =
#include "devices/cuda/elementwise_kernel.ptx.inc"
    ;

constexpr uint64_t kThreadsPerBlock = 256;
constexpr uint64_t kMaxBlocks = 4096;

}  // namespace

absl::StatusOr<std::shared_ptr<GpuEvent>> CudaElementwiseLauncher::Compute(const Elementwise& job) {
  FERRY_ASSIGN_OR_RETURN(CUcontext context, context_.get());
  const CudaScope scope(context);
  FERRY_RETURN_IF_ERROR(scope.status());
  const MutexLock lock(mutex_);
  if (stream_ == nullptr) {
    FERRY_RETURN_IF_ERROR(
        FERRY_CUDA(cuStreamCreateWithPriority, &stream_, CU_STREAM_NON_BLOCKING, /*priority=*/0));
  }
  FERRY_RETURN_IF_ERROR(Launch(stream_, job));
  absl::StatusOr<std::shared_ptr<GpuEvent>> event = CudaEvent::OnStream(context, stream_);
  if (!event.ok()) Cuda().cuStreamSynchronize(stream_);
  return event;
}

absl::Status CudaElementwiseLauncher::ComputeOn(CUstream stream, const Elementwise& job) {
  const MutexLock lock(mutex_);
  return Launch(stream, job);
}

absl::Status CudaElementwiseLauncher::Launch(CUstream stream, Elementwise job) {
  if (kernel_ == nullptr) {
    FERRY_ASSIGN_OR_RETURN(kernel_, LoadKernel(kElementwiseKernelPtx, kElementwiseKernelName));
  }
  void* argument = &job;
  const uint64_t blocks = std::min(job.count / kThreadsPerBlock + 1, kMaxBlocks);
  return FERRY_CUDA(cuLaunchKernel, kernel_, blocks, 1, 1, kThreadsPerBlock, 1, 1,
                    /*sharedMemBytes=*/0, stream, &argument, nullptr);
}

}  // namespace tensorferry
