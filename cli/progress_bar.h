#pragma once

#include <cstdint>
#include <string>

#include "base/clock.h"

namespace tensorferry {

// Such as "[###-------]", with `width` places.
std::string DrawBar(uint64_t done, uint64_t total, int width);

// Redraws one line on standard error, if that is a terminal. Not thread-safe.
class ProgressBar {
 public:
  enum class Unit : uint8_t { kBytes, kTasks };

  explicit ProgressBar(uint64_t total, Unit unit = Unit::kBytes);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void Advance(uint64_t amount);
  // Prints a line above it, on a terminal or not.
  void Say(const std::string& line);

 private:
  void Draw();

  const bool visible_;
  const uint64_t total_;
  const Unit unit_;
  const Instant started_ = Now();
  Instant drawn_;
  uint64_t done_ = 0;
};

}  // namespace tensorferry
