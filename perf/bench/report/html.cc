// A report as one web page.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"

#include "base/text.h"
#include "perf/bench/report/formats.h"

namespace tensorferry::bench {
namespace {

// Printable, and safe between tags and in quotes.
std::string EscapeHtml(std::string_view text) {
  return absl::StrReplaceAll(
      Printable(text),
      {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

// Figures over message size, which a chart draws as SVG.
struct Curve {
  struct Point {
    double value;
    double lowest;  // The band around the value.
    double highest;
  };

  std::string name;
  std::map<uint64_t, Point> points = {};  // By size.
};

constexpr double kLeft = 64;
constexpr double kRight = 530;
constexpr double kTop = 12;
constexpr double kBottom = 280;
constexpr double kLabelWidth = 56;
// Told apart with the common kinds of colour blindness too.
constexpr auto kColours = std::to_array<const char*>(
    {"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777"});

double Log2(uint64_t bytes) { return bytes == 0 ? -1 : std::log2(static_cast<double>(bytes)); }

class Axes {
 public:
  Axes(const std::set<uint64_t>& sizes, double lowest, double highest, bool logarithmic)
      : first_(Log2(*sizes.begin())), last_(Log2(*sizes.rbegin())), logarithmic_(logarithmic) {
    highest = std::max(highest, 1e-9);
    if (logarithmic) {
      const int least = static_cast<int>(std::floor(std::log10(std::max(lowest, 1e-3))));
      for (int power = least; ticks_.size() < 2 || ticks_.back() < highest; ++power)
        ticks_.push_back(std::pow(10, power));
      return;
    }
    double step = std::pow(10, std::floor(std::log10(highest)) - 1);
    for (const double factor : {2.0, 2.5, 2.0, 2.0}) step *= highest / step > 6 ? factor : 1;
    for (int i = 0; ticks_.empty() || ticks_.back() < highest; ++i) ticks_.push_back(i * step);
  }

  const std::vector<double>& ticks() const { return ticks_; }
  double X(uint64_t bytes) const {
    return std::lerp(kLeft, kRight,
                     first_ == last_ ? 0.5 : (Log2(bytes) - first_) / (last_ - first_));
  }
  double Y(double value) const {
    const double share = logarithmic_ ? std::log(std::max(value, ticks_[0]) / ticks_[0]) /
                                            std::log(ticks_.back() / ticks_[0])
                                      : value / ticks_.back();
    return std::lerp(kBottom, kTop, share);
  }
  std::string At(uint64_t bytes, double value) const {
    return absl::StrFormat("%.1f,%.1f ", X(bytes), Y(value));
  }

 private:
  const double first_;
  const double last_;
  const bool logarithmic_;
  std::vector<double> ticks_;
};

std::string DrawGrid(const Axes& axes, const std::set<uint64_t>& sizes) {
  std::string svg;
  for (const double tick : axes.ticks()) {
    absl::StrAppendFormat(&svg,
                          R"(<path class="grid" d="M%g %.1fH%g"/>)"
                          R"(<text x="%g" y="%.1f" text-anchor="end">%.9g</text>)",
                          kLeft, axes.Y(tick), kRight, kLeft - 8, axes.Y(tick) + 4, tick);
  }
  double labelled = -kLabelWidth;
  for (const uint64_t bytes : sizes) {
    if (axes.X(bytes) - labelled < kLabelWidth) continue;
    labelled = axes.X(bytes);
    absl::StrAppendFormat(&svg,
                          R"(<path class="grid" d="M%.1f %gV%g"/>)"
                          R"(<text x="%.1f" y="%g" text-anchor="middle">%s</text>)",
                          labelled, kTop, kBottom, labelled, kBottom + 20, FormatByteSize(bytes));
  }
  return svg;
}

std::string DrawCurve(const Curve& curve, const Axes& axes, const char* colour) {
  std::string line;
  std::string band;
  std::string dots;
  for (const auto& [bytes, point] : curve.points) {
    line += axes.At(bytes, point.value);
    band = absl::StrCat(axes.At(bytes, point.lowest), band, axes.At(bytes, point.highest));
    absl::StrAppendFormat(
        &dots, R"(<circle cx="%.1f" cy="%.1f" r="3.5"><title>%s, %s: %s</title></circle>)",
        axes.X(bytes), axes.Y(point.value), EscapeHtml(curve.name), FormatByteSize(bytes),
        FormatFigure(point.value));
  }
  return absl::StrFormat(R"(<g fill="%s" stroke="%s"><polygon opacity=".18" points="%s"/>)"
                         R"(<polyline fill="none" stroke-width="2" points="%s"/>%s</g>)",
                         colour, colour, band, line, dots);
}

// Sizes lie on a logarithmic axis. Empty if there is no point.
std::string DrawChart(const std::vector<Curve>& curves, const std::string& title,
                      bool logarithmic) {
  std::set<uint64_t> sizes;
  double lowest = HUGE_VAL;
  double highest = 0;
  for (const Curve& curve : curves) {
    for (const auto& [bytes, point] : curve.points) {
      sizes.insert(bytes);
      lowest = std::min(lowest, point.lowest);
      highest = std::max(highest, point.highest);
    }
  }
  if (sizes.empty()) return "";
  const Axes axes(sizes, lowest, highest, logarithmic);
  std::string drawing = DrawGrid(axes, sizes);
  std::string legend;
  for (size_t i = 0; i < curves.size(); ++i) {
    const char* colour = kColours[i % kColours.size()];
    drawing += DrawCurve(curves[i], axes, colour);
    absl::StrAppendFormat(&legend, R"(<span><b style="color:%s">&#9679;</b> %s</span> )", colour,
                          EscapeHtml(curves[i].name));
  }
  return absl::StrFormat(R"(<figure><figcaption>%s</figcaption>)"
                         R"(<svg viewBox="0 0 560 310" role="img" aria-label="%s">%s</svg>)"
                         "<p>%s</p></figure>\n",
                         EscapeHtml(title), EscapeHtml(title), drawing, legend);
}

constexpr char kHead[] = R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Tensorferry benchmark</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2rem; font-size: 1.2rem }
.side-by-side { display: flex; flex-wrap: wrap; gap: 1rem 2rem }
figure { margin: 0; max-width: 100%; overflow-x: auto }
figcaption { font-weight: 600; margin-bottom: .4rem }
figure p { margin: 0 0 0 4rem } figure span { margin-right: 1rem; white-space: nowrap }
svg { width: 36rem; max-width: 100%; font-size: 12px } .grid { stroke: #dde2e8 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px }
th, td { padding: .25rem .6rem; text-align: right; white-space: nowrap }
.rows td { border-top: 1px solid #dde2e8 }
.rows :is(td, th):nth-child(-n+3) { text-align: left }
.rows td[colspan] { text-align: left; white-space: normal }
.heat th { text-align: center }
.heat td { text-align: center; border: 2px solid #fff; padding: .6rem }
.bad { color: #a11; font-weight: 600 } .heat .bad { outline: 2px solid #a11; outline-offset: -3px }
</style></head><body>
<h1>Tensorferry benchmark</h1>
)";

std::string Tag(const char* name, const std::string& text, const std::string& attributes = "") {
  return absl::StrCat("<", name, attributes, ">", EscapeHtml(text), "</", name, ">");
}

const char* BadIf(bool bad) { return bad ? R"( class="bad")" : ""; }

std::string Summary(const Report& report) {
  const Plan& plan = report.plan;
  std::set<std::string> hosts;
  for (const Agent& agent : report.agents) hosts.insert(agent.host_info.host);
  return Tag(
      "p",
      absl::StrFormat(
          "Pattern %s%s, in %s memory, with %d workers on %s. Each row ran for %g s in %d "
          "repeats, and %d of %d had their bytes verified. Written %s.",
          NameOf(plan.pattern), plan.both_ways ? ", both ways" : "", DescribeDevice(plan.placement),
          report.agents.size(), ListNames({hosts.begin(), hosts.end()}), plan.seconds, plan.repeats,
          std::ranges::count_if(report.rows, &Row::ok), report.rows.size(),
          absl::FormatTime("%Y-%m-%d %H:%M UTC", absl::Now(), absl::UTCTimeZone())));
}

std::string List(const char* heading, const std::vector<std::string>& items) {
  if (items.empty()) return "";
  std::string html = Tag("h2", heading) + "<ul>";
  for (const std::string& item : items) html += Tag("li", item);
  return html + "</ul>\n";
}

// A curve for each workload and path. Several links show as their median, with a band over all.
template <typename PointOf>
std::vector<Curve> CurvesOf(const Report& report, PointOf point_of) {
  std::map<std::string, std::map<uint64_t, std::vector<Curve::Point>>> all;
  for (const Row& row : report.rows) {
    if (!row.ok() || row.flow.is_background) continue;
    const std::string name = absl::StrCat(NameOf(row.flow.work), ", ", row.result.transport);
    all[name][row.flow.bytes].push_back(point_of(row));
  }
  std::vector<Curve> curves;
  for (const auto& [name, by_size] : all) {
    Curve& curve = curves.emplace_back(Curve{name});
    for (const auto& [bytes, points] : by_size) {
      Curve::Point merged = points[0];
      std::vector<double> values;
      for (const Curve::Point& point : points) {
        values.push_back(point.value);
        merged.lowest = std::min(merged.lowest, point.lowest);
        merged.highest = std::max(merged.highest, point.highest);
      }
      merged.value = Median(values);
      curve.points[bytes] = merged;
    }
  }
  return curves;
}

std::string Charts(const Report& report) {
  const auto bandwidth = [](const Row& row) {
    const auto [slowest, fastest] = std::ranges::minmax(row.result.messages_per_s);
    return Curve::Point{row.gib_per_s(), row.InGib(slowest), row.InGib(fastest)};
  };
  const auto latency = [](const Row& row) {
    return Curve::Point{row.result.p50_us, row.result.p50_us, row.result.p99_us};
  };
  return DrawChart(CurvesOf(report, bandwidth), "Bandwidth in GiB/s: median, slowest to fastest",
                   /*logarithmic=*/false) +
         DrawChart(CurvesOf(report, latency), "Microseconds from start to OK: p50, up to p99",
                   /*logarithmic=*/true);
}

// The darker a cell, the nearer it is to the fastest.
std::string HeatMap(const Matrix& matrix, const Report& report) {
  double fastest = 0;
  for (const auto& [link, row] : matrix.cells)
    fastest = std::max(fastest, row->ok() ? row->messages_per_s() : 0);
  const auto style_of = [&](const Row& row) -> std::string {
    const bool bad = !row.ok() || row.slow || row.on_fallback;
    const double share = row.ok() ? row.messages_per_s() / fastest : 0;
    return absl::StrFormat(R"html(%s style="background:hsl(205 70%% %.0f%%)" title="%s")html",
                           BadIf(bad), 98 - 38 * share,
                           EscapeHtml(absl::StrCat(DescribeLink(row, report.agents), ": ",
                                                   row.ok() ? row.result.transport : row.error)));
  };
  std::string html = "<figure>" + Tag("figcaption", matrix.title) + R"(<table class="heat">)";
  const std::vector<std::vector<std::string>> lines = ToCells(matrix, report);
  for (int line = 0; line < std::ssize(lines); ++line) {
    html += "<tr>";
    for (int column = 0; column < std::ssize(lines[line]); ++column) {
      const auto cell = matrix.cells.find({line - 1, column - 1});
      html += Tag(line == 0 || column == 0 ? "th" : "td", lines[line][column],
                  cell == matrix.cells.end() ? "" : style_of(*cell->second));
    }
    html += "</tr>\n";
  }
  return html + "</table></figure>\n";
}

std::string Rows(const Report& report) {
  std::string html = R"(<figure><table class="rows"><tr>)";
  for (const char* heading : {"Work", "Link", "Path", "GiB/s", "Spread", "Messages/s", "p50 µs",
                              "p99 µs", "p99.9 µs", "CPU s/GiB"}) {
    html += Tag("th", heading);
  }
  for (const Row& row : report.rows) {
    const EndpointResult& result = row.result;
    absl::StrAppend(&html, "</tr>\n<tr", BadIf(!row.ok() || row.slow || row.on_fallback), ">",
                    Tag("td", DescribeWorkload(row.flow)),
                    Tag("td", DescribeLink(row, report.agents)));
    if (!row.ok()) {
      html += Tag("td", "failed: " + row.error, R"( colspan="8")");
      continue;
    }
    for (const std::string& cell :
         {absl::StrCat(result.transport, " ", result.interface, " ",
                       report.plan.placement.on_gpu ? result.gpu_path : ""),
          FormatFigure(row.gib_per_s()), absl::StrFormat("%.0f%%", 100 * row.spread()),
          FormatFigure(row.messages_per_s()), FormatFigure(result.p50_us),
          FormatFigure(result.p99_us), FormatFigure(result.p999_us),
          row.cpu_s_per_gib ? FormatFigure(*row.cpu_s_per_gib) : ""}) {
      html += Tag("td", cell);
    }
  }
  return html + "</tr></table></figure>\n";
}

}  // namespace

std::string ToHtml(const Report& report) {
  constexpr char kSideBySide[] = R"(<div class="side-by-side">)";
  std::string html = absl::StrCat(kHead, Summary(report), List("Regressions", report.regressions),
                                  List("Findings", report.findings));
  if (const std::vector<Matrix> matrices = MatricesOf(report); !matrices.empty()) {
    absl::StrAppend(&html, Tag("h2", "By link"), kSideBySide);
    for (const Matrix& matrix : matrices) html += HeatMap(matrix, report);
    html += "</div>\n";
  }
  absl::StrAppend(&html, Tag("h2", "By size"), kSideBySide, Charts(report), "</div>\n");
  std::vector<std::string> totals;
  totals.reserve(report.totals.size());
  for (const Total& total : report.totals) {
    totals.push_back(absl::StrFormat("%s %s %s: %s GiB/s over %d links", NameOf(total.work),
                                     FormatByteSize(total.bytes), total.nic,
                                     FormatFigure(total.gib_per_s), total.flows));
  }
  return absl::StrCat(html, List("Together", totals), Tag("h2", "All measurements"), Rows(report),
                      List("Why nothing faster was used", FallbackReasons(report)),
                      "</body></html>\n");
}

}  // namespace tensorferry::bench
