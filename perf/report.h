// A benchmark's rows, for people and for programs.
#pragma once

#include <string>

#include <nlohmann/json.hpp>

#include "perf/bench.h"

namespace tensorferry {

std::string TableHeading();
std::string TableLine(const BenchRow& row);

// A row with an error has null for every figure.
nlohmann::ordered_json ToJson(const BenchRow& row);

}  // namespace tensorferry
