// Ops of your own, for graphs. This file and those that it includes need no linking beyond Abseil's
// status, so a plug-in works in any worker.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <stop_token>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "tensorferry/export.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

// A node's settings.
using Attrs =
    std::map<std::string, std::variant<bool, int64_t, double, std::string, std::vector<int64_t>>>;

// One run of one node. It is valid until the kernel returns.
class TENSORFERRY_API OpContext {
 public:
  virtual ~OpContext() = default;

  virtual const std::string& node() const = 0;
  virtual const Attrs& attrs() const = 0;
  // Where the inputs and outputs are. A GPU is current while the kernel runs.
  virtual DeviceId device() const = 0;
  // Requested once the step has been aborted, and nobody wants the outputs.
  virtual std::stop_token cancelled() const = 0;

  // Other nodes may share these, so do not write them.
  virtual const std::vector<Tensor>& inputs() const = 0;
  // An input to write or keep. It is copied only if it is shared.
  virtual absl::StatusOr<Tensor> OwnInput(size_t index) = 0;

  // Each output needs one of these two. Use an output only until the kernel returns.
  virtual absl::StatusOr<Tensor> AllocateOutput(size_t index, DType dtype, const Dims& shape) = 0;
  // From any device, after the work that is on the cudaStream_t `stream`.
  virtual absl::Status CopyOutput(size_t index, const TensorView& value, void* stream) = 0;
};

struct Op {
  std::string name;
  // The type of each: a dtype such as "float32"; "any"; a variable such as "T", which is the same
  // dtype wherever it stands; or "dtype", which the node's attr of that name gives. With "..."
  // after it, the last input stands for any number.
  std::vector<std::string> inputs = {};
  std::vector<std::string> outputs = {};
  // Runs on a thread of the worker's, and may block. An error or exception aborts the step. GPU
  // work that it leaves on the default stream is waited for.
  std::function<absl::Status(OpContext&)> kernel = {};
  bool on_host = true;
  bool on_gpu = false;
};

}  // namespace tensorferry

// A plug-in is a shared library that defines this, and adds its ops.
extern "C" TENSORFERRY_API void tensorferry_ops_v1(std::vector<tensorferry::Op>& ops);
