#include "dataplane/backends/ucx/log.h"

#include <array>
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

#include <ucs/debug/log_def.h>

#include "base/log.h"
#include "base/text.h"

namespace tensorferry {
namespace {

// The first lines have the cause, and later ones its consequences.
constexpr size_t kEnoughComplaints = 600;

thread_local UcxComplaints* latest_complaints = nullptr;

// Written once, before the handler is installed.
bool user_configured_log = false;
ucs_log_level_t user_log_level = UCS_LOG_LEVEL_WARN;

ucs_log_func_rc_t HandleLogLine(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                                ucs_log_level_t level,
                                const ucs_log_component_config_t* /*component*/, const char* format,
                                va_list arguments) {
  const bool complaint = level <= UCS_LOG_LEVEL_WARN;
  if (user_configured_log && !complaint) return UCS_LOG_FUNC_RC_CONTINUE;
  const int error = errno;  // For "%m", here and in UCX's own handler.
  std::array<char, 1024> line{};
  std::vsnprintf(line.data(), line.size(), format, arguments);
  if (complaint) UcxComplaints::Add(line.data());
  // UCX logs to standard output, which is the host program's too. What matters of its errors comes
  // back as a status as well, so they are not warnings.
  if (!user_configured_log)
    Log(level == UCS_LOG_LEVEL_FATAL ? LogLevel::kError : LogLevel::kInfo, "UCX: ", line.data());
  errno = error;
  return user_configured_log && level <= user_log_level ? UCS_LOG_FUNC_RC_CONTINUE
                                                        : UCS_LOG_FUNC_RC_STOP;
}

}  // namespace

void TakeOverUcxLog() {
  static std::once_flag once;
  std::call_once(once, [] {
    user_configured_log =
        std::getenv("UCX_LOG_LEVEL") != nullptr || std::getenv("UCX_LOG_FILE") != nullptr;
    ucs_log_level_t& level = ucs_global_opts.log_component.log_level;
    user_log_level = level;
    ucs_log_push_handler(HandleLogLine);
    // The handler keeps a quieter user's log as quiet.
    if (level < UCS_LOG_LEVEL_WARN) level = UCS_LOG_LEVEL_WARN;
  });
}

UcxComplaints::UcxComplaints() : outer_(std::exchange(latest_complaints, this)) {}

UcxComplaints::~UcxComplaints() { latest_complaints = outer_; }

void UcxComplaints::Add(std::string_view line) {
  if (latest_complaints == nullptr) return;
  std::string& text = latest_complaints->text_;
  if (text.size() < kEnoughComplaints && text.find(line) == std::string::npos)
    AppendRemark(text, line);
}

std::string UcxComplaints::Take() {
  return latest_complaints == nullptr ? "" : Printable(std::exchange(latest_complaints->text_, {}));
}

}  // namespace tensorferry
