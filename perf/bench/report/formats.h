// Formats a report as JSON and CSV (json_csv.cc), HTML (html.cc) and text (text.cc), and reads
// an earlier one back (baseline.cc).
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include <nlohmann/json.hpp>

#include "perf/bench/report/report.h"

namespace tensorferry::bench {

// A row with an error has null for every figure.
nlohmann::ordered_json ToJson(const Row& row, const Report& report);
nlohmann::ordered_json ToJson(const Report& report);
// The rows, with the columns that they have in JSON.
std::string ToCsv(const Report& report);
// One page that needs no other file and runs no script.
std::string ToHtml(const Report& report);

// Formats the text table one line at a time, so that rows can be printed as they come.
class Table {
 public:
  // The agents must outlive it.
  Table(const Plan& plan, const std::vector<Agent>& agents, bool names_links);

  std::string Heading() const;
  std::string Line(const Row& row) const;
  std::string Line(const Total& total) const;

 private:
  std::string Start(const std::string& work, const std::string& size,
                    const std::string& link) const;

  const std::vector<Agent>& agents_;
  int link_width_ = 0;
};

// The links of one workload and size on one rail, by source and destination.
struct Matrix {
  std::string title;
  bool of_latency = false;
  std::map<std::pair<int, int>, const Row*> cells = {};

  // In microseconds or GiB/s.
  double FigureOf(const Row& row) const { return of_latency ? row.result.p50_us : row.gib_per_s(); }
};
// Empty unless there are links between more than two agents.
std::vector<Matrix> MatricesOf(const Report& report);
// With a heading, as cells of text.
std::vector<std::vector<std::string>> ToCells(const Matrix& matrix, const Report& report);

// Three significant digits or more, and no exponent.
std::string FormatFigure(double value);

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
