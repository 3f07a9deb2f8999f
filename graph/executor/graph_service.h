#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <tuple>

#include "graph/executor/part.h"
#include "runtime/calls/call_table.h"

namespace tensorferry {

// A worker's side of one session's graph: the parts that callers have registered, and the large
// constants. Used under the engine's lock.
class GraphService : public CallService {
 public:
  GraphService(GraphEnv graph_env, Rendezvous& rendezvous)
      : graph_env_(std::move(graph_env)), rendezvous_(rendezvous) {}

  // Keeps a constant in host memory for the workers that it is placed on.
  void Hold(uint64_t id, Tensor value) { constants_[KeyOf(id, DeviceId())] = std::move(value); }
  void Drop(uint64_t id) { constants_.erase(KeyOf(id, DeviceId())); }

  bool Serve(ServedCall& call) override;
  void OnCallerLost(uint64_t member_id, bool departed) override;
  void OnClosed(const absl::Status& /*status*/) override {}
  size_t CountUnfinished() const override { return 0; }

 private:
  class Registration;
  using ConstantKey = std::tuple<uint64_t, DeviceType, int>;

  static ConstantKey KeyOf(uint64_t id, DeviceId device) { return {id, device.type, device.index}; }
  absl::Status Register(ServedCall& call);
  absl::Status Run(ServedCall& call);
  absl::Status ReadConstant(ServedCall& call);

  const GraphEnv graph_env_;
  Rendezvous& rendezvous_;
  std::map<uint64_t, std::map<uint64_t, std::shared_ptr<Part>>> parts_;  // By caller and id.
  std::map<ConstantKey, Tensor> constants_;
};

}  // namespace tensorferry
