#pragma once

#include <cstddef>
#include <numeric>

namespace tensorferry {

// Where the `user`-th of those who each take `each` of `count` equally good ports begins. Every lap
// is shifted by one, so that users whose numbers are all even or all odd still cover the ports.
inline size_t FirstPortOf(size_t user, size_t each, size_t count) {
  if (each == 0 || count <= each) return 0;
  return (user * each + user * each / std::lcm(count, each)) % count;
}

}  // namespace tensorferry
