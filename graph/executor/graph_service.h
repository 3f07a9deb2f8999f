#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <tuple>

#include "graph/executor/part.h"
#include "runtime/calls/call_table.h"

namespace tensorferry {

// Serves one session's graph calls on a worker: it keeps the parts that callers have registered and
// the large constants, and starts a PartRun for each step. The worker's session owns it.
class GraphService : public CallService {
 public:
  GraphService(GraphEnv graph_env, Rendezvous& rendezvous)
      : graph_env_(std::move(graph_env)), rendezvous_(rendezvous) {}

  // Keeps a large constant in host memory, for the workers that it is placed on to read.
  void Hold(uint64_t id, Tensor value) REQUIRES_ENGINE {
    constants_[KeyOf(id, DeviceId())] = std::move(value);
  }
  void Drop(uint64_t id) REQUIRES_ENGINE { constants_.erase(KeyOf(id, DeviceId())); }

  bool Serve(ServedCall& call) override REQUIRES_ENGINE;
  void OnCallerLost(uint64_t member_id, bool departed) override REQUIRES_ENGINE;
  void OnClosed(const absl::Status& /*status*/) override {}

 private:
  class Registration;
  using ConstantKey = std::tuple<uint64_t, DeviceType, int>;

  static ConstantKey KeyOf(uint64_t id, DeviceId device) { return {id, device.type, device.index}; }
  absl::Status Register(ServedCall& call) REQUIRES_ENGINE;
  absl::Status Run(ServedCall& call) REQUIRES_ENGINE;
  absl::Status ReadConstant(ServedCall& call) REQUIRES_ENGINE;

  const GraphEnv graph_env_;
  Rendezvous& rendezvous_;
  std::map<uint64_t, std::map<uint64_t, std::shared_ptr<Part>>> parts_;  // By caller and id.
  std::map<ConstantKey, Tensor> constants_;
};

}  // namespace tensorferry
