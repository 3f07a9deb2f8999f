#pragma once

#include <list>
#include <map>
#include <set>
#include <string>
#include <tuple>

#include "control/monitoring/wait_list.h"
#include "control/sessions/session_table.h"

namespace tensorferry {

// The barriers at which members wait. MasterCore owns it. It runs under the master's mutex.
class Barriers {
 public:
  explicit Barriers(SessionTable& table);

  void Arrive(const v1::BarrierRequest& request, const RpcContext& rpc,
              const Reply<v1::BarrierResponse>& reply);
  void Withdraw(const v1::BarrierRequest& request);

  void AddWaits(WaitList& waits) const;
  void Tick(Instant now);
  void Shutdown();

 private:
  using Key = std::tuple<uint64_t, std::string, std::string>;  // Session id, name and job.

  struct Waiter {
    v1::StoredRequest receipt;
    Instant since;
    Instant deadline;
    Reply<v1::BarrierResponse> reply;
  };

  struct Barrier {
    const SessionRecord* session = nullptr;
    uint32_t count = 0;                  // As in the waiters' requests.
    std::map<uint64_t, Waiter> waiters;  // By member id.
    // Members that came and timed out. Errors do not list them as missing.
    std::set<uint64_t> gave_up;
  };

  absl::StatusOr<const SessionRecord*> SessionOf(const v1::BarrierRequest& request) const;
  void KeepFailure(uint64_t member_id, const Key& key, const absl::Status& status);
  // OK if there is none.
  absl::Status TakeFailure(uint64_t member_id, const Key& key);
  void OnDeparture(const SessionRecord& session, const std::string& who, const std::string& how);
  static absl::Status CheckCountAgrees(Barrier& barrier, const v1::BarrierRequest& request,
                                       Instant now);
  static void Expire(Barrier& barrier, const std::string& job, Instant now);
  static std::string DescribeMissing(const Barrier& barrier, const std::string& job);

  SessionTable& table_;
  std::map<Key, Barrier> barriers_;
  // Failures for members that had not arrived yet, by member id. Without these, a late member would
  // wait for others that have already failed and moved on. The oldest come first.
  std::map<uint64_t, std::list<std::pair<Key, absl::Status>>> pending_failures_;
};

}  // namespace tensorferry
