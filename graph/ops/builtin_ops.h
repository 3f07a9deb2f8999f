// The signatures and attrs of the ops that every worker has. The master and the workers use these.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "graph/ops/signature.h"

namespace tensorferry {

enum class Builtin : uint8_t {
  kPlaceholder,
  kConstant,
  kVariable,
  kAssign,
  kAssignAdd,
  kIdentity,
  kSlice,
  kConcat,
  kAdd,
  kCast,
};

std::optional<Builtin> FindBuiltin(const std::string& op);
// In the order of Builtin.
const std::vector<v1::OpSignature>& BuiltinSignatures();
inline const v1::OpSignature& SignatureOf(Builtin op) {
  return BuiltinSignatures()[static_cast<size_t>(op)];
}

// The built-in sources. The first is also the built-in sink.
inline constexpr char kSafetensorsOp[] = "safetensors";
inline constexpr char kNpyOp[] = "npy";
inline bool IsFileOp(const std::string& op) { return op == kSafetensorsOp || op == kNpyOp; }

// An assignment's first input only names the variable to change, and is not read.
inline bool IsAssignment(std::optional<Builtin> op) {
  return op == Builtin::kAssign || op == Builtin::kAssignAdd;
}

// A built-in node's attrs, checked.
struct BuiltinSettings {
  static absl::StatusOr<BuiltinSettings> Read(Builtin op, const v1::Node& node);

  DType dtype = DType::kUInt8;
  std::optional<Dims> shape;
  std::string container;
  int64_t dim = 0;
  int64_t start = 0;
  int64_t stop = INT64_MAX;
};

// Whether add, assign_add and cast support `dtype`.
absl::Status CheckArithmetic(DType dtype);

}  // namespace tensorferry
