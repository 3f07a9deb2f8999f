#pragma once

#include <string>
#include <vector>

#include "tests/fabric/line_rate/causes.h"

namespace tensorferry::fabric {

// Markdown: a row of tests/fabric/report.sh's table for each, and then a list of their causes.
std::string FormatRows(const std::string& card, const std::vector<Measurement>& measurements);

}  // namespace tensorferry::fabric
