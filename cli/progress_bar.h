#pragma once

#include <cstdint>

#include "base/clock.h"

namespace tensorferry {

// One line on standard error, if that is a terminal.
class ProgressBar {
 public:
  explicit ProgressBar(uint64_t total_bytes);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void Advance(uint64_t bytes);

 private:
  void Draw();

  const bool visible_;
  const uint64_t total_;
  const Instant started_ = Now();
  Instant drawn_;
  uint64_t done_ = 0;
};

}  // namespace tensorferry
