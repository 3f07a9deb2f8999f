#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "tensorferry/export.h"
#include "tensorferry/op.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

struct NodeOptions {
  std::string name = {};  // Unset: one that no other graph has.
  // All or part of a device's name, such as "ps/0", "/job:stage" or "gpu". The master chooses the
  // rest.
  std::string device = {};
  std::vector<std::string> after = {};  // Nodes that must have run first.
};

// Nodes for a session's graph. They may name nodes that the session has already.
//
// Each method that adds a node returns its name. As a tensor's name, that is the node's first
// output; "NAME:1" is its second. Errors are kept for status(), and for the call that takes the
// graph.
class TENSORFERRY_API Graph {
 public:
  // Protobuf's text and binary forms of tensorferry.v1.Graph.
  static absl::StatusOr<Graph> FromText(std::string_view text);
  static absl::StatusOr<Graph> FromBytes(std::string_view bytes);

  Graph();
  Graph(Graph&&) noexcept;
  Graph& operator=(Graph&&) noexcept;
  ~Graph();

  // Any op, built in or a worker's.
  std::string Node(std::string_view op, const std::vector<std::string>& inputs,
                   const Attrs& attrs = {}, const NodeOptions& options = {});

  // Must be fed. In `shape`, -1 is any extent.
  std::string Placeholder(DType dtype, const std::optional<Dims>& shape = {},
                          const NodeOptions& options = {});
  // Copies `value`, which is in host memory.
  std::string Constant(const TensorView& value, const NodeOptions& options = {});
  // Its output is its value when the step began. It lives in its device's resource container.
  std::string Variable(DType dtype, const Dims& shape, const NodeOptions& options,
                       std::string_view container = {});
  // These two run where the variable is, change it atomically, and give its new value.
  std::string Assign(const std::string& variable, const std::string& value,
                     const NodeOptions& options = {});
  std::string AssignAdd(const std::string& variable, const std::string& value,
                        const NodeOptions& options = {});
  std::string Identity(const std::string& input, const NodeOptions& options = {});
  // Negative numbers count from the end, as in Python.
  std::string Slice(const std::string& input, int dim, int64_t start, int64_t stop,
                    const NodeOptions& options = {});
  std::string Concat(const std::vector<std::string>& inputs, int dim,
                     const NodeOptions& options = {});
  // The shapes are equal, or one is a scalar's.
  std::string Add(const std::string& a, const std::string& b, const NodeOptions& options = {});
  std::string Cast(const std::string& input, DType dtype, const NodeOptions& options = {});

  const absl::Status& status() const;
  std::string ToText() const;
  std::string ToBytes() const;
  std::string ToDot() const;  // For Graphviz.

 private:
  friend class Client;
  friend class Session;
  struct Impl;

  std::unique_ptr<Impl> impl_;
};

}  // namespace tensorferry
