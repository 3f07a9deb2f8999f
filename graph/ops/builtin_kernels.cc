// The built-in ops' kernels. None writes an existing tensor, so steps share tensors without copies.

#include <algorithm>

#include "devices/blocking_ops.h"
#include "graph/ops/kernel_call.h"
#include "tensor/box.h"
#include "tensor/dtype.h"

namespace tensorferry {
namespace {

std::string Describe(const Tensor& tensor) {
  return DescribeTensor(tensor.dtype(), tensor.shape());
}

// A variable's state. Its device's ResourceManager owns it, and any thread may use it.
class Variable : public Resource {
 public:
  Variable(DType dtype, Dims shape) : dtype(dtype), shape(std::move(shape)) {}

  absl::StatusOr<Tensor> value() const {
    const MutexLock lock(value_mutex_);
    if (value_) return *value_;
    return absl::FailedPreconditionError("the variable has no value yet; run an assign first");
  }
  void set_value(const Tensor& value) {
    const MutexLock lock(value_mutex_);
    value_ = value;
  }

  const DType dtype;
  const Dims shape;
  Mutex update_mutex;  // Makes an assignment atomic. Reads do not take it.

 private:
  mutable Mutex value_mutex_;
  std::optional<Tensor> value_ ABSL_GUARDED_BY(value_mutex_);
};

absl::StatusOr<std::shared_ptr<Variable>> VariableOf(const Kernel& kernel) {
  const BuiltinSettings& declared = kernel.settings;
  const Dims shape = declared.shape.value_or(Dims());
  ResourceManager& resources = *kernel.device->resources;
  auto found = resources.Find<Variable>(declared.container, kernel.variable);
  if (absl::IsNotFound(found.status())) {
    // Another thread may add it first.
    resources
        .Add(declared.container, kernel.variable, std::make_shared<Variable>(declared.dtype, shape))
        .IgnoreError();
    found = resources.Find<Variable>(declared.container, kernel.variable);
  }
  if (!found.ok() || ((*found)->dtype == declared.dtype && (*found)->shape == shape)) return found;
  return Invalid("the variable is ", DescribeTensor(declared.dtype, shape),
                 ", but another session has made it ",
                 DescribeTensor((*found)->dtype, (*found)->shape));
}

absl::StatusOr<Tensor> Add(KernelCall& call, const Tensor& first, const Tensor& second) {
  const bool swaps = first.shape().empty();
  const Tensor& a = swaps ? second : first;
  const Tensor& b = swaps ? first : second;
  if (a.dtype() != b.dtype() || (a.shape() != b.shape() && !b.shape().empty())) {
    return Invalid("it cannot add ", Describe(first), " and ", Describe(second));
  }
  FERRY_RETURN_IF_ERROR(CheckArithmetic(a.dtype()));
  const Device& device = *call.kernel().device;
  FERRY_ASSIGN_OR_RETURN(Tensor sum, device.Allocate(a.dtype(), a.shape(),
                                                     std::max(a.view().origin, b.view().origin)));
  FERRY_RETURN_IF_ERROR(Compute(
      SumOf(a.dtype(), a.data(), b.data(), b.shape().empty(), sum.data(), a.view().element_count()),
      device.gpu));
  return sum;
}

absl::StatusOr<Tensor> Assign(KernelCall& call, bool adds) {
  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<Variable> variable, VariableOf(call.kernel()));
  Tensor value = call.inputs()[0];
  const bool fits = value.shape() == variable->shape || (adds && value.shape().empty());
  if (value.dtype() != variable->dtype || !fits) {
    return Invalid("the variable ", Quoted(call.kernel().variable), " is ",
                   DescribeTensor(variable->dtype, variable->shape), ", not ", Describe(value));
  }
  const MutexLock lock(variable->update_mutex);
  if (adds) {
    FERRY_ASSIGN_OR_RETURN(const Tensor old, variable->value());
    FERRY_ASSIGN_OR_RETURN(value, Add(call, old, value));
  }
  variable->set_value(value);
  return value;
}

absl::StatusOr<Tensor> Constant(Kernel& kernel) {
  const MutexLock lock(kernel.constant_mutex);
  const TensorView& value = kernel.constant.view();
  if (value.device != kernel.device->id) {
    FERRY_ASSIGN_OR_RETURN(Tensor moved,
                           kernel.device->Allocate(value.dtype, value.shape, value.origin));
    FERRY_RETURN_IF_ERROR(CopyTensor(value, nullptr, moved.view(), kernel.device->gpu));
    kernel.constant = std::move(moved);
  }
  return kernel.constant;
}

absl::StatusOr<size_t> DimOf(const Tensor& tensor, int64_t dim) {
  const int64_t rank = std::ssize(tensor.shape());
  if (dim < -rank || dim >= rank) return Invalid(Describe(tensor), " has no dimension ", dim);
  return static_cast<size_t>(dim < 0 ? dim + rank : dim);
}

absl::StatusOr<Tensor> SliceOf(KernelCall& call) {
  const Tensor& input = call.inputs()[0];
  const BuiltinSettings& settings = call.kernel().settings;
  FERRY_ASSIGN_OR_RETURN(const size_t dim, DimOf(input, settings.dim));
  const auto within = [extent = input.shape()[dim]](int64_t index) {
    return std::clamp<int64_t>(index < 0 ? index + extent : index, 0, extent);
  };
  const Box whole = Box::Whole(input.shape());
  Box part = whole;
  part.offset[dim] = within(settings.start);
  part.shape[dim] = std::max<int64_t>(within(settings.stop) - part.offset[dim], 0);
  FERRY_ASSIGN_OR_RETURN(Tensor output, call.AllocateOutput(0, input.dtype(), part.shape));
  Gpu* gpu = call.kernel().device->gpu;
  FERRY_RETURN_IF_ERROR(CopyTensor(PartOf(input.view(), whole, part), gpu, output.view(), gpu));
  return output;
}

absl::StatusOr<Tensor> Concat(KernelCall& call) {
  const Tensor& first = call.inputs()[0];
  FERRY_ASSIGN_OR_RETURN(const size_t dim, DimOf(first, call.kernel().settings.dim));
  Box whole = Box::Whole(first.shape());
  whole.shape[dim] = 0;
  for (const Tensor& input : call.inputs()) {
    Dims shape = input.shape();
    if (shape.size() == whole.shape.size()) shape[dim] = whole.shape[dim];
    if (input.dtype() != first.dtype() || shape != whole.shape ||
        __builtin_add_overflow(shape[dim], input.shape()[dim], &whole.shape[dim])) {
      return Invalid("it cannot join ", Describe(first), " and ", Describe(input),
                     " along dimension ", dim);
    }
  }
  FERRY_ASSIGN_OR_RETURN(Tensor output, call.AllocateOutput(0, first.dtype(), whole.shape));
  Gpu* gpu = call.kernel().device->gpu;
  Box part = whole;
  for (const Tensor& input : call.inputs()) {
    part.shape = input.shape();
    FERRY_RETURN_IF_ERROR(CopyTensor(input.view(), gpu, PartOf(output.view(), whole, part), gpu));
    part.offset[dim] += part.shape[dim];
  }
  return output;
}

absl::StatusOr<Tensor> Cast(KernelCall& call) {
  const Tensor& input = call.inputs()[0];
  const DType dtype = call.kernel().settings.dtype;
  FERRY_RETURN_IF_ERROR(CheckArithmetic(input.dtype()));
  FERRY_ASSIGN_OR_RETURN(Tensor output, call.AllocateOutput(0, dtype, input.shape()));
  FERRY_RETURN_IF_ERROR(Compute(
      CastOf(input.dtype(), input.data(), dtype, output.data(), input.view().element_count()),
      call.kernel().device->gpu));
  return output;
}

absl::StatusOr<Tensor> OutputOf(Builtin op, KernelCall& call) {
  switch (op) {
    case Builtin::kConstant:
      return Constant(call.kernel());
    case Builtin::kVariable: {
      FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<Variable> variable, VariableOf(call.kernel()));
      return variable->value();
    }
    case Builtin::kAssign:
    case Builtin::kAssignAdd:
      return Assign(call, op == Builtin::kAssignAdd);
    case Builtin::kIdentity:
      return call.inputs()[0];
    case Builtin::kSlice:
      return SliceOf(call);
    case Builtin::kConcat:
      return Concat(call);
    case Builtin::kAdd:
      return Add(call, call.inputs()[0], call.inputs()[1]);
    case Builtin::kCast:
      return Cast(call);
    case Builtin::kPlaceholder:
      break;
  }
  return Invalid("a placeholder must be fed");
}

}  // namespace

absl::Status RunBuiltin(Builtin op, KernelCall& call) {
  FERRY_ASSIGN_OR_RETURN(call.outputs()[0], OutputOf(op, call));
  return absl::OkStatus();
}

}  // namespace tensorferry
