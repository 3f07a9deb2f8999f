// A report as text.

#include "base/text.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

#include "perf/bench/report/formats.h"

namespace tensorferry::bench {
namespace {

constexpr char kColumns[] = "%-9s %8s %6s %10s %9s %9s %9s %9s  %s";

}  // namespace

std::string FormatFigure(double value) {
  const int whole_digits = value > 0 ? static_cast<int>(std::floor(std::log10(value))) + 1 : 3;
  return absl::StrFormat("%.*f", std::clamp(3 - whole_digits, 0, 6), value);
}

Table::Table(const Plan& plan, const std::vector<Agent>& agents, bool names_links)
    : agents_(agents) {
  if (!names_links) return;
  size_t widest = 0;
  for (const Agent& agent : agents) {
    size_t nic_width = 0;
    for (const Nic& nic : agent.host_info.nics)
      nic_width = std::max(nic_width, nic.name.size() + 1);
    widest = std::max(widest, ShortName(agent).size() + (plan.nics.empty() ? 0 : nic_width));
  }
  link_width_ = static_cast<int>(2 * widest + std::string_view(" ->   ").size());
}

std::string Table::Start(const std::string& work, const std::string& size,
                         const std::string& link) const {
  return absl::StrFormat("%-10s %8s  %-*s", work, size, link_width_, link_width_ > 0 ? link : "");
}

std::string Table::Heading() const {
  return Start("op", "size", "link") + absl::StrFormat(kColumns, "transport", "GiB/s", "spread",
                                                       "messages/s", "p50 us", "p99 us", "p99.9 us",
                                                       "CPU s/GiB", "verified");
}

std::string Table::Line(const Row& row) const {
  const EndpointResult& result = row.result;
  const std::string start =
      Start(row.flow.is_background ? "background" : NameOf(row.flow.work),
            FormatByteSize(row.flow.bytes), Printable(DescribeLink(row, agents_)));
  if (!row.ok()) return start + "failed: " + row.error;
  return start + absl::StrFormat(
                     kColumns, Printable(result.transport) + (result.encrypted ? "+tls" : ""),
                     FormatFigure(row.gib_per_s()), absl::StrFormat("%.0f%%", 100 * row.spread()),
                     FormatFigure(row.messages_per_s()), FormatFigure(result.p50_us),
                     FormatFigure(result.p99_us), FormatFigure(result.p999_us),
                     row.cpu_s_per_gib ? FormatFigure(*row.cpu_s_per_gib) : "", "yes");
}

std::string Table::Line(const Total& total) const {
  return Start(NameOf(total.work), FormatByteSize(total.bytes), absl::StrCat("all ", total.flows)) +
         absl::StrFormat("%-9s %8s %6s %10s", "", FormatFigure(total.gib_per_s), "",
                         FormatFigure(total.messages_per_s));
}

std::vector<Matrix> MatricesOf(const Report& report) {
  std::vector<Matrix> matrices;
  if (report.plan.pattern == Pattern::kPair || report.agents.size() <= 2) return matrices;
  for (const Row& row : report.rows) {
    if (row.flow.is_background) continue;
    const bool of_latency = row.flow.work == Workload::kPingPong;
    const std::string title =
        absl::StrCat(DescribeWorkload(row.flow), row.source_nic.empty() ? "" : " on ",
                     row.source_nic, of_latency ? ", p50 in us" : ", in GiB/s");
    auto matrix = std::ranges::find(matrices, title, &Matrix::title);
    if (matrix == matrices.end()) matrix = matrices.insert(matrix, {title, of_latency});
    matrix->cells[{row.flow.source, row.flow.destination}] = &row;
  }
  return matrices;
}

std::vector<std::vector<std::string>> ToCells(const Matrix& matrix, const Report& report) {
  std::vector<std::vector<std::string>> lines = {{"from \\ to"}};
  for (const Agent& agent : report.agents) {
    lines[0].push_back(ShortName(agent));
    lines.emplace_back(report.agents.size() + 1, "-")[0] = ShortName(agent);
  }
  for (const auto& [link, row] : matrix.cells) {
    lines[link.first + 1][link.second + 1] =
        !row->ok() ? "failed"
                   : absl::StrCat(FormatFigure(matrix.FigureOf(*row)), row->slow ? " slow" : "",
                                  row->on_fallback ? " fallback" : "");
  }
  return lines;
}

}  // namespace tensorferry::bench
