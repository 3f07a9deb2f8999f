#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/net/network.h"
#include "control/client/trace_file.h"
#include "control/security/trust.h"

namespace tensorferry {

// Makes a master and its workers record spans, including workers that register later, and gathers
// them on a thread of its own. The public Trace owns it. Destroying it ends the recording.
class TraceCollector {
 public:
  // Perfetto opens about this many in a browser. Later ones are only counted.
  static constexpr uint64_t kMaxSpans = 1'000'000;

  struct Result {
    std::vector<TracedServer> servers;
    uint64_t spans = 0;
    uint64_t dropped = 0;
    std::vector<std::string> problems;
  };

  TraceCollector(const HostPort& master, const Trust& trust);
  ~TraceCollector();

  // Returns once the master and all workers that answer are recording.
  absl::Status Start(const WaitLimit& wait_limit);
  // Call it once, after Start.
  Result Stop();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tensorferry
