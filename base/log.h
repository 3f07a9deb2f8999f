#pragma once

#include <functional>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace tensorferry {

enum class LogLevel { kDebug, kInfo, kWarning, kError };

using LogSink = std::function<void(LogLevel, std::string_view)>;

// The sink is called on the thread that logs, one line at a time. Null restores the default:
// standard error, from TENSORFERRY_LOG_LEVEL up.
void SetLogSink(LogSink sink);

void LogLine(LogLevel level, std::string_view line);

template <typename... Parts>
void Log(LogLevel level, const Parts&... parts) {
  LogLine(level, absl::StrCat(parts...));
}

}  // namespace tensorferry
