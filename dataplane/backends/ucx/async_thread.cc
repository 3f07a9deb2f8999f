#include "dataplane/backends/ucx/async_thread.h"

#include <sys/eventfd.h>

#include <cerrno>

#include <ucs/async/async_fwd.h>

#include "base/exhaustion.h"
#include "base/mutex.h"
#include "base/status.h"
#include "dataplane/backends/ucx/context.h"

namespace tensorferry {
namespace {

// Its pipe and epoll descriptor, and one to spare.
constexpr int kDescriptors = 4;
// One to spare, since gRPC may start a thread at any moment.
constexpr int kThreads = 2;

}  // namespace

absl::StatusOr<std::shared_ptr<UcxAsyncThread>> UcxAsyncThread::Get() {
  static Mutex mutex;
  static auto* const current = new std::weak_ptr<UcxAsyncThread>;
  const MutexLock lock(mutex);
  if (std::shared_ptr<UcxAsyncThread> running = current->lock()) return running;

  FileDescriptor watched(eventfd(0, EFD_CLOEXEC));
  if (!watched.valid()) return ExhaustionError(errno);
  FERRY_RETURN_IF_ERROR(CheckRoomForDescriptors(kDescriptors));
  FERRY_RETURN_IF_ERROR(CheckRoomForThreads(kThreads));
  const ucs_status_t status = ucs_async_set_event_handler(
      UCS_ASYNC_MODE_THREAD_SPINLOCK, watched.get(), UCS_EVENT_SET_EVREAD,
      [](int, ucs_event_set_types_t, void*) {}, nullptr, nullptr);
  if (status != UCS_OK) return UcxError("UCX cannot start its thread", status);
  auto started = std::make_shared<UcxAsyncThread>(std::move(watched));
  *current = started;
  return started;
}

UcxAsyncThread::~UcxAsyncThread() {
  if (!fork_guard_.forked()) ucs_async_remove_handler(watched_.get(), /*sync=*/1);
}

}  // namespace tensorferry
