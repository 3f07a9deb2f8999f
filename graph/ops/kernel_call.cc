#include "graph/ops/kernel_call.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "devices/blocking_ops.h"

namespace tensorferry {
namespace {

constexpr uint64_t kMaxInlineBytes = 32 << 10;
constexpr size_t kMaxOpErrorSize = 4000;

}  // namespace

bool KernelCall::RunsInline() const {
  if (!kernel_.builtin) return false;
  if (kernel_.builtin == Builtin::kIdentity || kernel_.builtin == Builtin::kVariable) return true;
  if (kernel_.device->gpu != nullptr) return false;
  uint64_t size = 0;
  for (const Tensor& input : inputs_) size += input.view().byte_size();
  if (IsAssignment(kernel_.builtin)) {
    const BuiltinSettings& variable = kernel_.settings;
    size += TensorView(static_cast<void*>(nullptr), variable.dtype, variable.shape.value_or(Dims()))
                .byte_size();
  }
  return size <= kMaxInlineBytes;
}

absl::Status KernelCall::Run(std::stop_token cancelled) {
  cancelled_ = std::move(cancelled);
  absl::Status status = kernel_.builtin ? RunBuiltin(*kernel_.builtin, *this) : RunRegistered();
  inputs_.clear();
  if (status.ok()) return status;
  // A new status, without marks: an op's own error is always a cause, never secondary.
  return Error(status.code(), "the node ", Quoted(node()), " (", Printable(kernel_.op),
               ") failed: ", Printable(Std(status.message().substr(0, kMaxOpErrorSize))));
}

absl::Status KernelCall::RunRegistered() {
  DTypes given;
  for (const Tensor& input : inputs_) given.emplace_back(input.dtype());
  FERRY_ASSIGN_OR_RETURN(const DTypes promised,
                         InferDTypes(kernel_.registered->signature, given, attrs()));
  Gpu* gpu = kernel_.device->gpu;
  FERRY_ASSIGN_OR_RETURN(const GpuScope scope, gpu != nullptr ? gpu->MakeCurrent() : GpuScope());
  FERRY_RETURN_IF_ERROR(CallUsersCode(kernel_.registered->op.kernel, *this));
  if (gpu != nullptr) {
    FERRY_ASSIGN_OR_RETURN(const auto work, gpu->RecordEvent(nullptr));
    FERRY_ASSIGN_OR_RETURN(const bool ended, AwaitGpu(*work, {.cancel = cancelled_}));
    if (!ended) return absl::CancelledError("cancelled");
  }
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const std::optional<Tensor>& output = outputs_[i];
    if (!output) return Invalid("it did not set its output ", i);
    const DType wanted = promised[i].value_or(output->dtype());
    if (wanted == output->dtype()) continue;
    return Invalid("its output ", i, " is ", Absl(NameOf(output->dtype())),
                   " where its signature says ", Absl(NameOf(wanted)));
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> KernelCall::OwnInput(size_t index) {
  if (index >= inputs_.size()) return Invalid("it has no input ", index);
  if (kernel_.owns_input[index]) return inputs_[index];
  const TensorView& shared = inputs_[index].view();
  const Device& device = *kernel_.device;
  FERRY_ASSIGN_OR_RETURN(Tensor copy, device.Allocate(shared.dtype, shared.shape, shared.origin));
  FERRY_RETURN_IF_ERROR(CopyTensor(shared, device.gpu, copy.view(), device.gpu));
  return copy;
}

absl::StatusOr<Tensor> KernelCall::Allocate(size_t index, DType dtype, const Dims& shape,
                                            Origin origin) {
  if (index >= outputs_.size()) return Invalid("it has no output ", index);
  if (SizeOf(dtype) == 0) return Invalid("its output ", index, " has an unknown dtype");
  if (origin == Origin::kOther) {
    for (const Tensor& input : inputs_) origin = std::max(origin, input.view().origin);
  }
  FERRY_ASSIGN_OR_RETURN(Tensor tensor, kernel_.device->Allocate(dtype, shape, origin));
  outputs_[index] = tensor;
  return tensor;
}

absl::StatusOr<Tensor> KernelCall::AllocateOutput(size_t index, DType dtype, const Dims& shape) {
  return Allocate(index, dtype, shape, Origin::kOther);
}

absl::Status KernelCall::CopyOutput(size_t index, const TensorView& value, void* stream) {
  FERRY_ASSIGN_OR_RETURN(Gpu * gpu, AwaitTensor(*kernel_.devices, value, stream, cancelled_));
  // `value` may be a view of what this replaces.
  const std::optional<Tensor> replaced = index < outputs_.size() ? outputs_[index] : std::nullopt;
  FERRY_ASSIGN_OR_RETURN(const Tensor output,
                         Allocate(index, value.dtype, value.shape, value.origin));
  return CopyTensor(value, gpu, output.view(), kernel_.device->gpu);
}

}  // namespace tensorferry
