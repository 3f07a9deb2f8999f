#pragma once

#include <map>
#include <memory>
#include <string>

#include "runtime/calls/call_table.h"
#include "runtime/pools/exposed_pool.h"
#include "runtime/session/session_port.h"

namespace tensorferry {

// The pools that one worker exposes in one session. Used under the engine's lock.
class PoolTable : public CallService {
 public:
  explicit PoolTable(Rendezvous& rendezvous) : rendezvous_(rendezvous) {}

  absl::Status Add(const std::shared_ptr<ExposedPool>& pool);
  void Remove(const ExposedPool& pool);

  bool Serve(ServedCall& call) override;
  void OnCallerLost(uint64_t member_id, bool departed) override;
  void OnDraining() override;
  void OnClosed(const absl::Status& status) override;
  size_t CountUnfinished() const override;

 private:
  absl::Status Open(ServedCall& call, const std::string& name);
  absl::Status Move(ServedCall& call, const v1::MoveBlocks& move);
  absl::StatusOr<ExposedPool*> Find(uint64_t id) const;

  Rendezvous& rendezvous_;
  std::map<std::string, std::shared_ptr<ExposedPool>> by_name_;
  std::map<uint64_t, ExposedPool*> by_id_;
  std::multimap<std::string, std::shared_ptr<ServedCall>> early_opens_;
};

}  // namespace tensorferry
