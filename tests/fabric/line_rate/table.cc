#include "tests/fabric/line_rate/table.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

#include "base/text.h"

namespace tensorferry::fabric {
namespace {

std::string RateCell(double gigabits) {
  return gigabits > 0 ? absl::StrFormat("%.*f", gigabits < 10 ? 2 : 1, gigabits) : "-";
}

// Rounded down, so that what misses the goal never shows it.
std::string ShareCell(double part, double whole) {
  return part > 0 && whole > 0 ? absl::StrCat(std::floor(100 * part / whole), "%") : "-";
}

}  // namespace

std::string FormatRows(const std::string& card, const std::vector<Measurement>& measurements) {
  std::string rows;
  std::vector<std::string> notes;
  const auto add_once = [](std::vector<std::string>& list, const std::string& item) {
    if (std::ranges::count(list, item) == 0) list.push_back(item);
  };
  for (const Measurement& m : measurements) {
    std::vector<std::string> labels;
    for (const auto& [label, detail] : LikelyCauses(m)) {
      add_once(labels, label);
      add_once(notes, absl::StrCat("- **", label, "**: ", Printable(detail), "\n"));
    }
    const double line = LineRate(m);
    const std::vector<std::string> cells = {
        card,
        m.gpu ? absl::StrCat("GPU ", *m.gpu) : "host",
        absl::StrCat(m.op, " ", FormatByteSize(m.bytes)),
        RateCell(line),
        RateCell(m.gigabits),
        ShareCell(m.gigabits, line),
        RateCell(m.ib_read_bw),
        ShareCell(m.ib_read_bw, line),
        ShareCell(m.gigabits, m.ib_read_bw),
        labels.empty() ? "none: it reaches the goal" : absl::StrJoin(labels, "; ")};
    absl::StrAppend(&rows, "| ", absl::StrJoin(cells, " | "), " |\n");
  }
  return rows + absl::StrJoin(notes, "");
}

}  // namespace tensorferry::fabric
