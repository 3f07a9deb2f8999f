// Ops of your own, for graphs and jobs. This file and those that it includes need no linking beyond
// Abseil's status, so a plug-in works in any worker.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "tensorferry/export.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

// A node's settings, or the arguments of a source or sink.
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
  // Copies from any device, after the work that is on the cudaStream_t `stream`.
  virtual absl::Status CopyOutput(size_t index, const TensorView& value, void* stream) = 0;
};

// A piece of a dataset: a file, a range of indices, or a range within a file. Its source says what
// these mean.
struct Task {
  static constexpr int64_t kEnd = INT64_MAX;

  std::string name = {};
  int64_t start = 0;
  int64_t stop = kEnd;

  friend bool operator==(const Task&, const Task&) = default;
};

// One tensor or group that a source emitted.
struct Element {
  // A lone tensor, or a group in its source's order.
  Tensor tensor;
  std::vector<std::pair<std::string, Tensor>> group;
  bool is_group = false;
  int64_t epoch = 0;
  int64_t task = 0;            // Its task's index in the dataset.
  int64_t index = 0;           // Its own index in the task.
  std::string structure = {};  // From EmitNested.
};

// One run of one task. It is valid until the source or sink returns, for one thread at a time.
class TENSORFERRY_API TaskContext {
 public:
  virtual ~TaskContext() = default;

  virtual const Task& task() const = 0;
  virtual int64_t task_index() const = 0;
  virtual int64_t epoch() const = 0;
  virtual const Attrs& args() const = 0;
  // Requested once nobody wants the rest.
  virtual std::stop_token cancelled() const = 0;
};

class TENSORFERRY_API SourceContext : public TaskContext {
 public:
  // Hands over one element, from any device, after the work that is on the cudaStream_t `stream`.
  // It waits while the consumer is behind, and returns once the memory is free. After an error,
  // return.
  virtual absl::Status Emit(const TensorView& tensor, void* stream = nullptr) = 0;
  virtual absl::Status Emit(const TensorGroup& group, void* stream = nullptr) = 0;
  // For language bindings: a group with a structure, as in SendOptions.
  virtual absl::Status EmitNested(const TensorGroup& group, const std::string& structure,
                                  void* stream) = 0;
};

class TENSORFERRY_API SinkContext : public TaskContext {
 public:
  // The file to write, whole or not at all. It becomes the name of a task in the new dataset. A
  // task that is run again has the same path.
  virtual const std::string& path() const = 0;
  // The task's next element, in host memory, or nothing after its last.
  virtual absl::StatusOr<std::optional<Element>> Next() = 0;
};

// An op that a worker adds to the built-in ones. It has one of `kernel`, `source` and `sink`.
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
  // For jobs. Each runs once for each task, on a thread of the worker's, and may block. An error or
  // exception fails the task.
  std::function<absl::Status(SourceContext&)> source = {};
  std::function<absl::Status(SinkContext&)> sink = {};
};

}  // namespace tensorferry

// A plug-in is a shared library that defines this, and adds its ops.
extern "C" TENSORFERRY_API void tensorferry_ops_v1(std::vector<tensorferry::Op>& ops);
