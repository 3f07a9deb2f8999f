#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "tensorferry/export.h"

namespace tensorferry {

struct TraceInfo {
  std::vector<std::string> servers;  // "master", and the workers' names.
  uint64_t spans = 0;
  uint64_t dropped = 0;  // Spans for which there was no room.
  // The servers whose spans may be incomplete, each with the cause.
  std::vector<std::string> problems;
};

// A recording of what a master and its workers do. Dropping it unfinished writes nothing.
class TENSORFERRY_API Trace {
 public:
  Trace(Trace&&) noexcept;
  Trace& operator=(Trace&&) noexcept;
  ~Trace();

  // Ends the recording, and writes the file. Repeatable.
  absl::StatusOr<TraceInfo> Finish();

 private:
  friend class Client;
  class Impl;
  explicit Trace(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace tensorferry
