#include "cli/console.h"

#include <algorithm>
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

std::string FormatTable(std::vector<std::vector<std::string>> rows) {
  const auto width = [](const std::string& text) {
    return static_cast<size_t>(
        std::count_if(text.begin(), text.end(), [](char byte) { return (byte & 0xc0) != 0x80; }));
  };
  std::vector<size_t> widths(rows[0].size());
  for (std::vector<std::string>& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = Printable(row[i]);
      widths[i] = std::max(widths[i], width(row[i]));
    }
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    if (!text.empty()) text += '\n';
    for (size_t i = 0; i < row.size(); ++i) {
      text.append(row[i]).append(widths[i] - width(row[i]) + 2, ' ');
    }
    text.erase(text.find_last_not_of(' ') + 1);
  }
  return text;
}

Json ErrorObject(const absl::Status& status) {
  return {{"error", Printable(Std(status.message()))},
          {"code", absl::StatusCodeToString(status.code())}};
}

}  // namespace tensorferry
