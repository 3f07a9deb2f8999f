#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace tensorferry {

// A parsed Python literal.
struct PythonValue {
  // kCount is a whole number from 0 up. kOther is None, bytes, or any other number.
  enum class Kind : uint8_t { kOther, kBool, kCount, kText, kTuple, kList, kDict };

  bool is_sequence() const { return kind == Kind::kTuple || kind == Kind::kList; }

  Kind kind = Kind::kOther;
  int64_t number = 0;
  std::string text = {};                // Only its ASCII characters are exact.
  std::vector<PythonValue> items = {};  // A dict's keys and values take turns. A set is a list.
};

// Reads the Python that a .npy header is written in: what ast.literal_eval takes, and Python 2's
// long numbers. Errors repeat nothing of the text.
absl::StatusOr<PythonValue> ParsePythonLiteral(std::string_view text);

}  // namespace tensorferry
