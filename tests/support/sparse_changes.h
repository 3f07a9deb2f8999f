#pragma once

#include "tests/support/data.h"

namespace tensorferry {

// `data`, with one random bit flipped for every `one_in` bytes.
inline Data WithFlips(Data data, size_t one_in, uint64_t seed) {
  std::mt19937_64 random(seed);
  for (size_t i = 0; i < data.size() / one_in; ++i)
    data[random() % data.size()] ^= 1U << random() % 8;
  return data;
}

// Version 0 is a pattern, and each later one changes about a byte in 500.
inline Data SparseVersion(size_t size, int version) {
  Data data = Pattern(size, 1);
  for (int i = 1; i <= version; ++i) data = WithFlips(std::move(data), 500, i);
  return data;
}

}  // namespace tensorferry
