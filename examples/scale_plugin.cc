// A plug-in with an op for graphs and a source for jobs. Start a worker with it:
//   tensorferry worker --master HOST --name stage/0 --plugins libscale_plugin.so

#include <algorithm>

#include "tensorferry/op.h"

namespace {

// Multiplies by the node's attr "factor".
absl::Status Scale(tensorferry::OpContext& context) {
  const auto attr = context.attrs().find("factor");
  const double* factor =
      attr == context.attrs().end() ? nullptr : std::get_if<double>(&attr->second);
  if (factor == nullptr) return absl::InvalidArgumentError("it needs the real attr \"factor\"");

  const tensorferry::Tensor& input = context.inputs()[0];
  const auto output = context.AllocateOutput(0, input.dtype(), input.shape());
  if (!output.ok()) return output.status();
  const float* first = input.data<float>();
  std::transform(first, first + input.view().element_count(), output->data<float>(),
                 [&](float value) { return static_cast<float>(value * *factor); });
  return absl::OkStatus();
}

// Makes an element of each index in the task's range.
absl::Status Count(tensorferry::SourceContext& context) {
  for (int64_t index = context.task().start; index < context.task().stop; ++index) {
    absl::Status status = context.Emit(tensorferry::TensorView(&index, {}));
    if (!status.ok()) return status;
  }
  return absl::OkStatus();
}

}  // namespace

void tensorferry_ops_v1(std::vector<tensorferry::Op>& ops) {
  ops.push_back({.name = "scale", .inputs = {"float32"}, .outputs = {"float32"}, .kernel = Scale});
  ops.push_back({.name = "count", .source = Count});
}
