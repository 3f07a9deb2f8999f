#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include <nlohmann/json.hpp>

#include "perf/bench/report/report.h"

namespace tensorferry::bench {

// What an earlier `bench --json` printed.
class Baseline {
 public:
  static absl::StatusOr<Baseline> Load(const std::string& path);

  // A sentence for each row that uses a slower path than the baseline's matching row, or has lost
  // more than `tolerance` of its speed. It is an error if no row has a match.
  absl::StatusOr<std::vector<std::string>> Regressions(const Report& report,
                                                       double tolerance) const;

 private:
  Baseline(std::string path, std::vector<nlohmann::json> rows)
      : path_(std::move(path)), rows_(std::move(rows)) {}

  std::string path_;
  std::vector<nlohmann::json> rows_;
};

}  // namespace tensorferry::bench
