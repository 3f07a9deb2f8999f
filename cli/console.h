#pragma once

#include <cstdint>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include <nlohmann/json.hpp>

#include "base/clock.h"

namespace tensorferry {

using Json = nlohmann::ordered_json;

// A subcommand's output, and the token by which SIGINT and SIGTERM stop it. The main thread owns
// it.
class Console {
 public:
  Console(bool json, std::stop_token interrupt) : json_(json), interrupt_(std::move(interrupt)) {}

  bool json() const { return json_; }
  const std::stop_token& interrupt() const { return interrupt_; }

  // Prints `text`, or with --json `object`, and flushes. With --json, a command prints one object.
  void Report(const std::string& text, const Json& object);
  // Prints nothing with --json.
  void Say(const std::string& text) const;
  void ReportError(const absl::Status& status);

 private:
  const bool json_;
  const std::stop_token interrupt_;
  bool reported_ = false;
};

// How --json shows a failure.
Json ErrorObject(const absl::Status& status);
inline Json NullIfEmpty(const std::string& text) { return text.empty() ? Json() : Json(text); }

// Text in aligned columns. The first row is the heading.
std::string FormatTable(std::vector<std::vector<std::string>> rows);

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
