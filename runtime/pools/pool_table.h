#pragma once

#include <map>
#include <memory>
#include <string>

#include "runtime/calls/call_table.h"
#include "runtime/pools/exposed_pool.h"
#include "runtime/session/session_port.h"

namespace tensorferry {

// Routes peers' requests to the pools that this worker exposes in one session.
class PoolTable : public CallService {
 public:
  explicit PoolTable(Rendezvous& rendezvous) : rendezvous_(rendezvous) {}

  absl::Status Add(const std::shared_ptr<ExposedPool>& pool) REQUIRES_ENGINE;
  void Remove(const ExposedPool& pool) REQUIRES_ENGINE;
  void ForEach(const std::function<void(const ExposedPool&)>& visit) const REQUIRES_ENGINE {
    for (const auto& [name, pool] : by_name_) visit(*pool);
  }

  bool Serve(ServedCall& call) override REQUIRES_ENGINE;
  void OnCallerLost(uint64_t member_id, bool departed) override REQUIRES_ENGINE;
  void OnDraining() override REQUIRES_ENGINE;
  void OnClosed(const absl::Status& status) override REQUIRES_ENGINE;
  size_t CountUnfinished() const override REQUIRES_ENGINE;

 private:
  absl::Status Open(ServedCall& call, const std::string& name) REQUIRES_ENGINE;
  absl::Status Route(ServedCall& call, const v1::LeaseName& lease) REQUIRES_ENGINE;
  absl::StatusOr<ExposedPool*> Find(uint64_t id) const REQUIRES_ENGINE;

  Rendezvous& rendezvous_;
  std::map<std::string, std::shared_ptr<ExposedPool>> by_name_;
  std::map<uint64_t, ExposedPool*> by_id_;
  std::multimap<std::string, std::shared_ptr<ServedCall>> early_opens_;  // Waiting for Add.
};

}  // namespace tensorferry
