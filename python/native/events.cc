#include "python/native/events.h"

#include <sys/eventfd.h>

#include <cerrno>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "base/exhaustion.h"
#include "base/log.h"
#include "python/native/calls.h"

namespace tensorferry::python {
namespace {

// Beyond this, lines are dropped until Python has caught up.
constexpr size_t kMaxLines = 10'000;

struct Mailbox {
  explicit Mailbox(int bell) : bell(bell) {}

  const int bell;
  std::mutex mutex;
  std::vector<uint64_t> done;
  std::vector<std::pair<LogLevel, std::string>> lines;
};

Mailbox* mailbox = nullptr;  // Never destroyed: threads may post while the process exits.

// Repeatable, since the thread that reads the bell may not start at the first try.
int Open() {
  if (mailbox != nullptr) return mailbox->bell;
  const int bell = eventfd(0, EFD_CLOEXEC);
  if (bell < 0) Check(ExhaustionError(errno));
  mailbox = new Mailbox(bell);
  SetLogSink([](LogLevel level, std::string_view line) {
    const std::lock_guard lock(mailbox->mutex);
    if (mailbox->lines.size() < kMaxLines) mailbox->lines.emplace_back(level, line);
    eventfd_write(mailbox->bell, 1);
  });
  return mailbox->bell;
}

nb::tuple Take() {
  std::unique_lock lock(mailbox->mutex);
  const auto done = std::exchange(mailbox->done, {});
  const auto lines = std::exchange(mailbox->lines, {});
  lock.unlock();
  nb::list tokens;
  nb::list records;
  for (uint64_t token : done) tokens.append(token);
  for (const auto& [level, line] : lines) {
    records.append(nb::make_tuple(static_cast<int>(level), Text(line)));
  }
  return nb::make_tuple(tokens, records);
}

}  // namespace

void PostDone(uint64_t token) {
  const std::lock_guard lock(mailbox->mutex);
  mailbox->done.push_back(token);
  eventfd_write(mailbox->bell, 1);
}

void BindEvents(nb::module_& module) {
  module.def("open_events", &Open);
  module.def("take_events", &Take);
}

}  // namespace tensorferry::python
