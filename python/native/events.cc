// Passes finished transfers and log lines to Python. The library's threads never take the GIL, so
// they queue these here, and the thread of _common/events.py takes them.

#include <sys/eventfd.h>

#include <cerrno>
#include <utility>

#include "base/exhaustion.h"
#include "base/log.h"
#include "base/mutex.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"

namespace tensorferry::python {
namespace {

// Beyond this, lines are dropped until Python has caught up.
constexpr size_t kMaxLogLines = 10'000;

struct EventQueue {
  explicit EventQueue(int wake_fd) : wake_fd(wake_fd) {}

  const int wake_fd;  // An eventfd, on which Python's thread sleeps.
  Mutex mutex;
  std::vector<uint64_t> done ABSL_GUARDED_BY(mutex);
  std::vector<std::pair<LogLevel, std::string>> lines ABSL_GUARDED_BY(mutex);
};

EventQueue* events = nullptr;  // Never destroyed: threads may post while the process exits.

// Returns the eventfd. Repeatable, since Python's thread may fail to start at the first try.
int OpenEvents() {
  if (events != nullptr) return events->wake_fd;
  const int wake_fd = eventfd(0, EFD_CLOEXEC);
  if (wake_fd < 0) Check(ExhaustionError(errno));
  events = new EventQueue(wake_fd);
  SetLogSink([](LogLevel level, std::string_view line) {
    const MutexLock lock(events->mutex);
    if (events->lines.size() < kMaxLogLines) events->lines.emplace_back(level, line);
    eventfd_write(events->wake_fd, 1);
  });
  return wake_fd;
}

// Returns the finished transfers' tokens, and each log line's level and text.
auto TakeEvents() {
  MutexLock lock(events->mutex);
  auto done = std::exchange(events->done, {});
  const auto lines = std::exchange(events->lines, {});
  lock.Unlock();
  return std::tuple(std::move(done), Map(lines, [](const auto& line) {
                      return std::tuple(static_cast<int>(line.first), Text(line.second));
                    }));
}

}  // namespace

void PostDone(uint64_t token) {
  const MutexLock lock(events->mutex);
  events->done.push_back(token);
  eventfd_write(events->wake_fd, 1);
}

void BindEvents(nb::module_& module) {
  module.def("open_events", &OpenEvents);
  module.def("take_events", &TakeEvents);
  module.def("post_done", &PostDone);
  nb::class_<BackgroundCall>(module, "BackgroundCall")
      .def(nb::init<>())
      .def("enter", &BackgroundCall::Enter)
      .def("exit", &BackgroundCall::Exit)
      .def("cancel", &BackgroundCall::Cancel)
      .def("is_under_way", &BackgroundCall::is_under_way)
      .def("await_under_way", &BackgroundCall::AwaitUnderWay);
}

}  // namespace tensorferry::python
