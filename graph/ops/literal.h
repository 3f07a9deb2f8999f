// A constant's value.
#pragma once

#include "absl/status/statusor.h"

#include "proto/graph.pb.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

absl::StatusOr<v1::Literal> MakeLiteral(const TensorView& value);

// Checks it, and gives its dtype, shape and origin, without data.
absl::StatusOr<TensorView> DescribeLiteral(const v1::Literal& literal);

// Refuses a large one, unless a worker holds its value.
absl::Status CheckMayCrossGrpc(const v1::Literal& literal);

// In host memory. It must not be held by a worker.
absl::StatusOr<Tensor> ReadLiteral(const v1::Literal& literal);

}  // namespace tensorferry
