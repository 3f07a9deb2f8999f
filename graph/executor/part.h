#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "graph/ops/kernel_call.h"
#include "graph/ops/kernel_threads.h"
#include "proto/peer.pb.h"
#include "runtime/session/session_port.h"
#include "tensorferry/session.h"

namespace tensorferry {

class PartRun;

// What the graphs of all of a worker's sessions share.
struct GraphEnv {
  std::shared_ptr<ProgressEngine> engine;
  std::shared_ptr<const OpRegistry> ops;
  std::shared_ptr<KernelThreads> threads;
  size_t allocation_limit;
};

// One worker's partition of a step's graph, checked once and then run for each step. GraphService
// and the PartRuns share it. Only its kernels may be used without the engine lock.
class Part {
 public:
  struct Node {
    // Whether it may change state, so that steps must run it one at a time and in order.
    bool is_ordered() const {
      return kernel != nullptr && (kernel->registered != nullptr || IsAssignment(kernel->builtin));
    }

    std::unique_ptr<Kernel> kernel;  // Null for a send or a receive.
    bool sends = false;
    std::string key;
    std::string peer;
    bool with_caller = false;  // Whether it is a feed or a fetch.
    DeviceId device;

    std::vector<uint32_t> inputs;
    uint32_t first_output = 0;
    std::vector<uint32_t> successors;  // Once for each data or control input that names this node.
    std::list<PartRun*> run_queue;     // Of an ordered node. Only the first may run it.
  };

  // A large constant that the registration has yet to read from the worker that holds it.
  struct HeldConstant {
    Kernel* kernel;
    v1::Literal literal;
  };

  Part(GraphEnv graph_env, std::shared_ptr<SessionPort> port, DeviceManager devices)
      : graph_env(std::move(graph_env)), port(std::move(port)), devices_(std::move(devices)) {}

  absl::Status Build(const v1::RegisterPart& request);

  const GraphEnv graph_env;
  const std::shared_ptr<SessionPort> port;

  std::vector<Node> nodes;
  std::vector<uint32_t> pending_counts;  // For each node, how many others it waits for.
  std::vector<uint32_t> use_counts;      // For each output, how many nodes read it.
  std::vector<HeldConstant> held_constants;
  std::set<std::string> destinations;  // The workers that it sends to, besides the caller.
  std::set<PartRun*> runs GUARDED_BY_ENGINE;

 private:
  absl::Status AddNode(const v1::PartNode& given, const std::string& caller);
  absl::Status AddEdges(const v1::PartNode& given, Node& node);
  absl::Status PrepareBuiltin(Builtin op, const v1::PartNode& given, Kernel& kernel);
  bool IsNewlyAllocated(uint32_t output) const;

  const DeviceManager devices_;
  std::vector<uint32_t> producers_;  // For each output, the node that makes it.
};

}  // namespace tensorferry
