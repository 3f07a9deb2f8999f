// Curves over message size, as SVG.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace tensorferry::bench {

struct Curve {
  struct Point {
    double value;
    double lowest;  // The band around the value.
    double highest;
  };

  std::string name;
  std::map<uint64_t, Point> points = {};  // By size.
};

// Sizes lie on a logarithmic axis. Empty if there is no point.
std::string DrawChart(const std::vector<Curve>& curves, const std::string& title, bool logarithmic);

// Printable, and safe between tags and in quotes.
std::string EscapeHtml(std::string_view text);

}  // namespace tensorferry::bench
