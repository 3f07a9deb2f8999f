#include "dataplane/backends/ucx/async_thread.h"

#include <sys/eventfd.h>

#include <cerrno>
#include <mutex>

#include <ucs/async/async_fwd.h>

#include "base/resources.h"
#include "base/status.h"
#include "base/system.h"
#include "dataplane/backends/ucx/context.h"

namespace tensorferry {
namespace {

// Its pipe and epoll descriptor, and one to spare.
constexpr int kDescriptors = 4;
// One to spare, since gRPC may start a thread at any moment.
constexpr int kThreads = 2;

}  // namespace

absl::StatusOr<std::shared_ptr<void>> HoldUcxThread() {
  static std::mutex mutex;
  static auto* const current = new std::weak_ptr<void>;
  const std::lock_guard lock(mutex);
  if (std::shared_ptr<void> held = current->lock()) return held;

  // The thread runs while it has a descriptor to watch. Nothing ever signals this one.
  auto never = std::make_shared<FileDescriptor>(eventfd(0, EFD_CLOEXEC));
  if (!never->valid()) return ExhaustionError(errno);
  FERRY_RETURN_IF_ERROR(CheckRoomForDescriptors(kDescriptors));
  FERRY_RETURN_IF_ERROR(CheckRoomForThreads(kThreads));
  const ucs_status_t status = ucs_async_set_event_handler(
      UCS_ASYNC_MODE_THREAD_SPINLOCK, never->get(), UCS_EVENT_SET_EVREAD,
      [](int, ucs_event_set_types_t, void*) {}, nullptr, nullptr);
  if (status != UCS_OK) return UcxError("UCX cannot start its thread", status);
  std::shared_ptr<void> held(never.get(), [never, guard = ForkGuard()](void*) mutable {
    if (!guard.forked()) ucs_async_remove_handler(never->get(), /*sync=*/1);
    never = nullptr;
  });
  *current = held;
  return held;
}

}  // namespace tensorferry
