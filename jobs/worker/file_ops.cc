#include "jobs/worker/file_ops.h"

#include "base/status.h"
#include "base/system.h"
#include "base/text.h"
#include "graph/ops/builtin_ops.h"

namespace tensorferry {

absl::StatusOr<Batching> Batching::From(const Attrs& args) {
  Batching batching;
  for (const auto& [name, value] : args) {
    if (name == "batch") {
      const int64_t* rows = std::get_if<int64_t>(&value);
      if (rows == nullptr || *rows < 1) return Invalid("batch must be a whole number from 1 up");
      batching.rows = *rows;
    } else if (name == "drop_last") {
      if (!std::holds_alternative<bool>(value)) return Invalid("drop_last must be true or false");
      batching.drop_last = std::get<bool>(value);
    } else {
      return Invalid("the built-in sources take batch and drop_last, not ", Quoted(name));
    }
  }
  if (batching.drop_last && !batching.rows) return Invalid("drop_last needs batch");
  return batching;
}

std::vector<v1::OpSignature> FileOpSignatures() {
  const auto make = [](const char* name, v1::OpSignature::Kind kind) {
    v1::OpSignature signature = SignatureOf(Op{name});
    signature.set_kind(kind);
    return signature;
  };
  return {make(kNpyOp, v1::OpSignature::SOURCE), make(kSafetensorsOp, v1::OpSignature::SOURCE),
          make(kSafetensorsOp, v1::OpSignature::SINK)};
}

absl::Status CheckTaskMemory(uint64_t bytes, size_t allocation_limit) {
  const uint64_t limit = std::min<uint64_t>(allocation_limit, PhysicalMemory());
  if (bytes <= limit) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted, "it would take ", FormatByteSize(bytes),
               " of memory, and the worker may allocate ", FormatByteSize(limit),
               "; use smaller tasks or batches");
}

}  // namespace tensorferry
