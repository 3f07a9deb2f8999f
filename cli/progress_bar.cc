#include "cli/progress_bar.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "absl/strings/str_format.h"

#include "base/text.h"

namespace tensorferry {

ProgressBar::ProgressBar(uint64_t total_bytes)
    : visible_(isatty(STDERR_FILENO) != 0), total_(total_bytes) {
  Draw();
}

ProgressBar::~ProgressBar() {
  Draw();
  if (visible_) std::fputc('\n', stderr);
}

void ProgressBar::Advance(uint64_t bytes) {
  done_ += bytes;
  if (Now() - drawn_ >= std::chrono::milliseconds(100)) Draw();
}

void ProgressBar::Draw() {
  if (!visible_) return;
  drawn_ = Now();
  const double share = total_ == 0 ? 1 : static_cast<double>(done_) / static_cast<double>(total_);
  const double seconds = std::max(std::chrono::duration<double>(drawn_ - started_).count(), 1e-6);
  const std::string figures =
      absl::StrFormat("%3d%% %10s of %s %10s/s", static_cast<int>(share * 100),
                      FormatByteSize(done_), FormatByteSize(total_),
                      FormatByteSize(static_cast<uint64_t>(static_cast<double>(done_) / seconds)));

  winsize window{};
  const int columns =
      ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0 ? window.ws_col : 80;
  const int width = std::clamp(columns - static_cast<int>(figures.size()) - 4, 0, 40);
  std::string bar(static_cast<size_t>(share * width), '#');
  bar.resize(width, '-');
  // A line that wraps could not be drawn over.
  std::fprintf(stderr, "\r%.*s", columns - 1,
               (width > 0 ? "[" + bar + "] " + figures : figures).c_str());
}

}  // namespace tensorferry
