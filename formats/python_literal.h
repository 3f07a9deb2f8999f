#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include <nlohmann/json.hpp>

namespace tensorferry {

// Reads the Python that a .npy header is written in: dicts, lists, tuples, strings, whole numbers
// from 0 up, True, False and None. Tuples become arrays; escapes in strings are kept as written.
absl::StatusOr<nlohmann::json> ParsePythonLiteral(std::string_view text);

}  // namespace tensorferry
