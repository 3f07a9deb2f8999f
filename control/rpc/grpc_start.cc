#include "control/rpc/grpc_start.h"

#include <grpc/support/cpu.h>

#include <algorithm>

#include "absl/base/internal/sysinfo.h"
#include <grpcpp/grpcpp.h>

#include "base/exhaustion.h"
#include "base/mutex.h"
#include "base/status.h"
#include "base/system.h"

namespace tensorferry {

absl::Status StartGrpc() {
  static Mutex mutex;
  // A channel that never connects holds gRPC and its threads until the process ends. Shutting down,
  // gRPC would wait for ever for any thread that it had failed to start in the meantime.
  static const std::shared_ptr<grpc::Channel>* holder = nullptr;
  static const ForkGuard guard;
  if (guard.forked()) {
    return absl::FailedPreconditionError(
        "this process was forked after its parent had used Tensorferry, and gRPC does not survive "
        "that; start it with exec");
  }
  const MutexLock lock(mutex);
  if (holder != nullptr) return absl::OkStatus();
  constexpr int kDescriptors = 8;
  // gRPC starts its event engine's pool, two executors and three timer threads.
  const int threads = std::clamp(static_cast<int>(gpr_cpu_num_cores()), 2, 32) + 5;
  FERRY_RETURN_IF_ERROR(CheckRoomForDescriptors(kDescriptors));
  FERRY_RETURN_IF_ERROR(CheckRoomForThreads(threads));
  // Abseil otherwise looks this up when threads first queue for a mutex, and leaves ENOENT in
  // errno. gRPC 1.51 takes a mutex between connect and its look at errno, and would give up the
  // connection.
  absl::base_internal::NominalCPUFrequency();
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  holder = new std::shared_ptr(
      grpc::CreateCustomChannel("ipv4:127.0.0.1:1", grpc::InsecureChannelCredentials(), arguments));
  return absl::OkStatus();
}

}  // namespace tensorferry
