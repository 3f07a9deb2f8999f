#include "cli/progress_bar.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "absl/strings/str_format.h"

#include "base/text.h"

namespace tensorferry {
namespace {

double Share(uint64_t done, uint64_t total) {
  return total == 0 ? 1 : static_cast<double>(done) / static_cast<double>(total);
}

}  // namespace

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
