// One timeline of several servers, in the JSON trace-event format that Perfetto opens.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "formats/output_file.h"
#include "proto/profiler.pb.h"

namespace tensorferry {

struct TracedServer {
  std::string name;
  int64_t zero_ns = 0;  // When the trace began, by the server's clock.
  std::vector<v1::Spans> batches = {};
};

// Each server is a process. Spans that overlap go on separate rows.
absl::Status WriteTrace(const std::vector<TracedServer>& servers, OutputFile& file);

}  // namespace tensorferry
