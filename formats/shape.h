#pragma once

#include <limits>
#include <optional>

#include <nlohmann/json.hpp>

#include "tensorferry/tensor.h"

namespace tensorferry {

// Nothing unless `list` is an array of whole numbers from 0 up.
inline std::optional<Dims> DimsFrom(const nlohmann::json& list) {
  if (!list.is_array()) return std::nullopt;
  Dims dims;
  for (const nlohmann::json& item : list) {
    if (!item.is_number_unsigned() || item.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
      return std::nullopt;
    }
    dims.push_back(item.get<int64_t>());
  }
  return dims;
}

}  // namespace tensorferry
