// Converts between tensors and v1::Literal, the value of a constant node.
#pragma once

#include "absl/status/statusor.h"

#include "proto/graph.pb.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

absl::StatusOr<v1::Literal> MakeLiteral(const TensorView& value);

// Checks `literal`, and returns its dtype, shape and origin, without data.
absl::StatusOr<TensorView> DescribeLiteral(const v1::Literal& literal);

// Refuses a large literal, unless its bytes stay with a worker.
absl::Status CheckMayCrossGrpc(const v1::Literal& literal);

// Copies the value into host memory. `literal` must carry its own bytes.
absl::StatusOr<Tensor> ReadLiteral(const v1::Literal& literal);

}  // namespace tensorferry
