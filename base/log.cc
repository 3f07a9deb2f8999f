#include "base/log.h"

#include <array>
#include <cstdio>
#include <cstdlib>

#include "absl/strings/match.h"

#include "base/mutex.h"
#include "base/text.h"

namespace tensorferry {
namespace {

constexpr std::array kLevelNames = {"debug", "info", "warning", "error"};

struct SinkSlot {
  Mutex mutex;
  LogSink sink ABSL_GUARDED_BY(mutex);
};

// Never destroyed: threads may log while the process exits.
SinkSlot& Slot() {
  static auto* slot = new SinkSlot;
  return *slot;
}

LogLevel ThresholdFromEnvironment() {
  const char* name = std::getenv("TENSORFERRY_LOG_LEVEL");
  for (size_t level = 0; name != nullptr && level < kLevelNames.size(); ++level) {
    if (absl::EqualsIgnoreCase(name, kLevelNames[level])) return static_cast<LogLevel>(level);
  }
  return LogLevel::kWarning;
}

}  // namespace

void SetLogSink(LogSink sink) {
  const MutexLock lock(Slot().mutex);
  Slot().sink = std::move(sink);
}

void LogLine(LogLevel level, std::string_view line) {
  static const LogLevel threshold = ThresholdFromEnvironment();
  const MutexLock lock(Slot().mutex);
  if (Slot().sink) {
    Slot().sink(level, Printable(line));
  } else if (level >= threshold) {
    std::fprintf(stderr, "tensorferry: %s: %s\n", kLevelNames[static_cast<size_t>(level)],
                 Printable(line).c_str());
  }
}

}  // namespace tensorferry
