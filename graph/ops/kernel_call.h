#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "devices/device_manager.h"
#include "graph/ops/builtin_ops.h"
#include "graph/ops/op_registry.h"

namespace tensorferry {

// One node's op, ready to run on its device. Its Part owns it. Once the part is registered only
// `constant` changes, so several threads may run it at once.
struct Kernel {
  std::string node;
  std::string op;
  const DeviceManager* devices = nullptr;
  const Device* device = nullptr;
  size_t output_count = 0;

  // For a user's op.
  const OpRegistry::Entry* registered = nullptr;
  Attrs attrs;
  std::vector<bool> owns_input;  // For each input, whether nothing else has that tensor.

  // For a built-in op. An assignment has its variable's name and settings.
  std::optional<Builtin> builtin;
  BuiltinSettings settings;
  std::string variable;
  Mutex constant_mutex;
  Tensor constant ABSL_GUARDED_BY(constant_mutex);  // A small one moves to its GPU when first run.
};

// One run of a kernel, and the context that a user's op sees. PartRun makes it, and runs it under
// the engine lock if RunsInline, or else on a kernel thread.
class KernelCall : public OpContext {
 public:
  KernelCall(Kernel& kernel, std::vector<Tensor> inputs)
      : kernel_(kernel), inputs_(std::move(inputs)), outputs_(kernel.output_count) {}

  // Whether running it takes less time than handing it to another thread.
  bool RunsInline() const;
  // The error names the node.
  absl::Status Run(std::stop_token cancelled = {});

  Kernel& kernel() const { return kernel_; }
  std::vector<std::optional<Tensor>>& outputs() { return outputs_; }

  const std::string& node() const override { return kernel_.node; }
  const Attrs& attrs() const override { return kernel_.attrs; }
  DeviceId device() const override { return kernel_.device->id; }
  std::stop_token cancelled() const override { return cancelled_; }
  const std::vector<Tensor>& inputs() const override { return inputs_; }
  absl::StatusOr<Tensor> OwnInput(size_t index) override;
  absl::StatusOr<Tensor> AllocateOutput(size_t index, DType dtype, const Dims& shape) override;
  absl::Status CopyOutput(size_t index, const TensorView& value, void* stream) override;

 private:
  absl::Status RunRegistered();
  absl::StatusOr<Tensor> Allocate(size_t index, DType dtype, const Dims& shape, Origin origin);

  Kernel& kernel_;
  std::vector<Tensor> inputs_;
  std::vector<std::optional<Tensor>> outputs_;
  std::stop_token cancelled_;
};

absl::Status RunBuiltin(Builtin op, KernelCall& call);

}  // namespace tensorferry
