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

// What all of a worker's graphs use.
struct GraphEnv {
  std::shared_ptr<ProgressEngine> engine;
  std::shared_ptr<const OpRegistry> ops;
  std::shared_ptr<KernelThreads> threads;
  size_t allocation_limit;
};

// A worker's share of a step, checked and ready to run again and again. Only its kernels may be
// used without the engine's lock.
class Part {
 public:
  struct Node {
    // Whether it may change state.
    bool is_ordered() const {
      return kernel != nullptr && (kernel->registered != nullptr || IsAssignment(kernel->builtin));
    }

    std::unique_ptr<Kernel> kernel;  // Null for a send or a receive.
    bool sends = false;
    std::string key;
    std::string peer;
    bool with_caller = false;
    DeviceId device;

    std::vector<uint32_t> inputs;
    uint32_t first_output = 0;
    std::vector<uint32_t> successors;  // Once for each input or wait that names this node.
    std::list<PartRun*> turns;         // Steps take an ordered node one at a time.
  };

  // A large constant, which its registration still has to bring.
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
  std::vector<uint32_t> waits;  // For each node, how many others it needs.
  std::vector<uint32_t> uses;   // For each output.
  std::vector<HeldConstant> held_constants;
  std::set<std::string> destinations;  // The workers that it sends to, besides the caller.
  std::set<PartRun*> runs;

 private:
  absl::Status AddNode(const v1::PartNode& given, const std::string& caller);
  absl::Status Link(const v1::PartNode& given, Node& node);
  absl::Status PrepareBuiltin(Builtin op, const v1::PartNode& given, Kernel& kernel);
  absl::Status PrepareRegistered(const v1::PartNode& given, Kernel& kernel) const;
  bool IsFresh(uint32_t output) const;

  const DeviceManager devices_;
  std::vector<uint32_t> producers_;  // For each output.
};

}  // namespace tensorferry
