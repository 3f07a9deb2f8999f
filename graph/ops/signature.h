// An op's signature: which dtypes it takes and gives, and where it runs.
#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"

#include "proto/graph.pb.h"
#include "tensorferry/op.h"

namespace tensorferry {

// nullopt stands for a dtype that is known only when the op runs.
using DTypes = std::vector<std::optional<DType>>;

v1::OpSignature SignatureOf(const Op& op);
absl::Status CheckSignature(const v1::OpSignature& signature);

inline bool RunsOn(const v1::OpSignature& signature, DeviceId device) {
  return device.type == DeviceType::kGpu ? signature.on_gpu() : signature.on_host();
}

// Returns the outputs' dtypes, or an error if the inputs or attrs do not fit the signature.
absl::StatusOr<DTypes> InferDTypes(const v1::OpSignature& signature, const DTypes& inputs,
                                   const Attrs& attrs);

}  // namespace tensorferry
