#include "cli/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "absl/strings/str_format.h"

#include "base/text.h"

namespace tensorferry {
namespace {

void PrintLine(const std::string& line) {
  std::puts(line.c_str());
  std::fflush(stdout);
}

double Share(uint64_t done, uint64_t total) {
  return total == 0 ? 1 : static_cast<double>(done) / static_cast<double>(total);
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

std::string DrawBar(uint64_t done, uint64_t total, int width) {
  std::string bar(static_cast<size_t>(std::min(Share(done, total), 1.0) * width), '#');
  bar.resize(width, '-');
  return "[" + bar + "]";
}

ProgressBar::ProgressBar(uint64_t total, Unit unit)
    : visible_(isatty(STDERR_FILENO) != 0), total_(total), unit_(unit) {
  Draw();
}

ProgressBar::~ProgressBar() {
  Draw();
  if (visible_) std::fputc('\n', stderr);
}

void ProgressBar::Advance(uint64_t amount) {
  done_ += amount;
  if (Now() - drawn_ >= std::chrono::milliseconds(100)) Draw();
}

void ProgressBar::Say(const std::string& line) {
  std::fprintf(stderr, "%s%s\n", visible_ ? "\r\033[K" : "", line.c_str());
  Draw();
}

void ProgressBar::Draw() {
  if (!visible_) return;
  drawn_ = Now();
  const double seconds = std::max(std::chrono::duration<double>(drawn_ - started_).count(), 1e-6);
  const int percent = static_cast<int>(Share(done_, total_) * 100);
  const std::string figures =
      unit_ == Unit::kTasks
          ? absl::StrFormat("%3d%% %*d of %d tasks", percent, absl::StrCat(total_).size(), done_,
                            total_)
          : absl::StrFormat(
                "%3d%% %10s of %s %10s/s", percent, FormatByteSize(done_), FormatByteSize(total_),
                FormatByteSize(static_cast<uint64_t>(static_cast<double>(done_) / seconds)));

  winsize window{};
  const int columns =
      ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0 ? window.ws_col : 80;
  const int width = std::clamp(columns - static_cast<int>(figures.size()) - 4, 0, 40);
  // A line that wraps could not be drawn over.
  std::fprintf(stderr, "\r%.*s", columns - 1,
               (width > 0 ? DrawBar(done_, total_, width) + " " + figures : figures).c_str());
}

}  // namespace tensorferry
