#include "perf/bench/report/chart.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

#include "base/text.h"
#include "perf/bench/report/formats.h"

namespace tensorferry::bench {
namespace {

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

}  // namespace

std::string EscapeHtml(std::string_view text) {
  return absl::StrReplaceAll(
      Printable(text),
      {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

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

}  // namespace tensorferry::bench
