// Takes the place of this folder where the CUDA toolkit is missing.

#include "devices/gpu.h"

namespace tensorferry {

const absl::StatusOr<std::vector<Gpu*>>& DiscoverGpus() {
  static const auto* const kNone = new absl::StatusOr<std::vector<Gpu*>>(
      absl::NotFoundError("this Tensorferry was built without the CUDA toolkit"));
  return *kNone;
}

}  // namespace tensorferry
