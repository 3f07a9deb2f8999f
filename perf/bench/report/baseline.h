#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include <nlohmann/json.hpp>

#include "perf/bench/row.h"

namespace tensorferry::bench {

// What an earlier `bench --json` printed.
class Baseline {
 public:
  static absl::StatusOr<Baseline> Load(const std::string& path);

  // A sentence for each row that is on a slower path than its like, or has lost more than that
  // share of its speed. It is an error if no row has a like.
  absl::StatusOr<std::vector<std::string>> Regressions(const Report& report,
                                                       double tolerance) const;

 private:
  Baseline(std::string path, std::vector<nlohmann::json> rows)
      : path_(std::move(path)), rows_(std::move(rows)) {}

  std::string path_;
  std::vector<nlohmann::json> rows_;
};

}  // namespace tensorferry::bench
