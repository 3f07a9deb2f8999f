// An op's signature: which dtypes it takes and gives, and where it runs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "proto/graph.pb.h"
#include "tensorferry/op.h"

namespace tensorferry {

// Nothing stands for a dtype that only a run can tell.
using DTypes = std::vector<std::optional<DType>>;

v1::OpSignature SignatureOf(const Op& op);
absl::Status CheckSignature(const v1::OpSignature& signature);

inline bool RunsOn(const v1::OpSignature& signature, DeviceId device) {
  return device.type == DeviceType::kGpu ? signature.on_gpu() : signature.on_host();
}

// The outputs' dtypes, or how the inputs and attrs do not fit.
absl::StatusOr<DTypes> InferDTypes(const v1::OpSignature& signature, const DTypes& inputs,
                                   const Attrs& attrs);

}  // namespace tensorferry
