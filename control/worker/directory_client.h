#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

#include "base/clock.h"
#include "base/limits.h"
#include "base/mutex.h"
#include "base/recent_map.h"
#include "control/client/master_client.h"
#include "proto/control.pb.h"

namespace tensorferry {

// A worker's client of the master's Directory. It keeps all that the worker offers, and adds
// whatever the master has not confirmed to the heartbeats. HeartbeatClient owns it. Any thread may
// call it.
class DirectoryClient {
 public:
  DirectoryClient(MasterClient& master, const v1::Caller& caller)
      : master_(master), caller_(caller) {}

  // These wait for the master.

  // If it fails, or the placement is a refusal, nothing is on offer.
  absl::StatusOr<v1::Placement> Offer(uint64_t member_id, v1::Offer offer,
                                      const WaitLimit& wait_limit);
  absl::StatusOr<v1::Edition> Find(v1::FindVersionRequest request, const WaitLimit& wait_limit);
  // If the publishers have restarted, it returns their newest version once, whatever `after` is.
  absl::StatusOr<int64_t> WaitVersion(uint64_t member_id, const std::string& name,
                                      std::optional<int64_t> after, const WaitLimit& wait_limit);
  absl::Status AwaitFetched(v1::AwaitFetchedRequest request, const WaitLimit& wait_limit);
  // Sends what the Note methods recorded. It gives up soon, since a heartbeat will send it too.
  void Flush(uint64_t member_id, const std::stop_token& cancel);

  // These do not block.

  void NoteRetired(uint64_t member_id, uint64_t offer_id);
  // `replica_id` is of the offer that the fetch has filled, if any.
  void NoteFetched(uint64_t member_id, const v1::Receipt& receipt, uint64_t replica_id);
  void Forget(uint64_t member_id);

  // HeartbeatClient calls these.
  void AddUnconfirmed(v1::HeartbeatRequest& heartbeat);
  void NoteConfirmed(const v1::Holdings& holdings);
  void OnRegistered();

 private:
  struct Member {
    // Returns whether it may have published that version number before.
    bool NotePublished(const std::string& name, int64_t version);
    uint64_t ReportedRun(const std::string& name);

    v1::Holdings holdings;
    uint64_t confirmed = 0;
    RecentMap<int64_t> highest_published{kEndedNamesKept};
    // Of the names that it has forgotten, any of which an unknown name may be.
    std::optional<int64_t> highest_forgotten;
    RecentMap<uint64_t> reported_runs{kEndedNamesKept};
    std::map<uint64_t, uint64_t> unplaced;  // Offers, each with the first sequence that has it.
  };

  v1::Holdings& Change(uint64_t member_id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  v1::Offer* FindOffer(uint64_t member_id, uint64_t offer_id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<v1::AdvertiseResponse> Advertise(uint64_t member_id, const WaitLimit& wait_limit);

  MasterClient& master_;
  const v1::Caller& caller_;
  Mutex mutex_;
  std::map<uint64_t, Member> members_ ABSL_GUARDED_BY(mutex_);
  // From 1, so that the one before any change is not 0.
  uint64_t last_sequence_ ABSL_GUARDED_BY(mutex_) = 1;
};

}  // namespace tensorferry
