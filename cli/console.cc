#include "cli/console.h"

#include <cstdio>

#include "base/text.h"

namespace tensorferry {
namespace {

void PrintLine(const std::string& line) {
  std::puts(line.c_str());
  std::fflush(stdout);
}

}  // namespace

void Console::Report(const std::string& text, const Json& object) {
  reported_ = true;
  PrintLine(
      json_ ? object.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace)
            : text);
}

void Console::Say(const std::string& text) const {
  if (!json_) PrintLine(text);
}

void Console::ReportError(const absl::Status& status) {
  std::fprintf(stderr, "tensorferry: error: %s\n", Printable(Std(status.message())).c_str());
  if (json_ && !reported_) Report("", ErrorObject(status));
}

Json ErrorObject(const absl::Status& status) {
  return {{"error", Printable(Std(status.message()))},
          {"code", absl::StatusCodeToString(status.code())}};
}

}  // namespace tensorferry
