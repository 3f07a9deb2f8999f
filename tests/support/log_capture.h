#pragma once

#include <mutex>
#include <string>

#include "base/log.h"

namespace tensorferry {

// Collects the log for as long as it lives.
class LogCapture {
 public:
  LogCapture() {
    SetLogSink([this](LogLevel, std::string_view line) {
      const std::lock_guard lock(mutex_);
      text_.append(line).append("\n");
    });
  }
  ~LogCapture() { SetLogSink(nullptr); }

  std::string text() const {
    const std::lock_guard lock(mutex_);
    return text_;
  }

 private:
  mutable std::mutex mutex_;
  std::string text_;
};

}  // namespace tensorferry
