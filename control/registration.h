#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <thread>

#include "absl/status/statusor.h"

#include "base/clock.h"
#include "control/master_client.h"
#include "proto/control.pb.h"

namespace tensorferry {

// A worker's standing with the master: it registers, heartbeats, registers again when the master
// has forgotten it, and passes on the master's news. Any thread may call it.
class Registration {
 public:
  // Called one at a time.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void OnRegistered(Nanos heartbeat_timeout) = 0;
    virtual void OnMemberNews(const v1::MemberNews& news) = 0;
    // Every membership is over.
    virtual void OnForgotten(const absl::Status& reason) = 0;
  };

  Registration(MasterClient& master, v1::Worker self, Listener& listener)
      : master_(master), self_(std::move(self)), listener_(listener) {}
  ~Registration() { Stop(); }

  // Registers, and starts the heartbeats.
  absl::Status Start(const Patience& patience);
  // Unregisters. Repeatable, from one thread at a time.
  void Stop();

  // The member's id. The session itself comes as news, possibly later.
  absl::StatusOr<uint64_t> Join(const std::string& session, const v1::SessionConfig& config,
                                const Patience& patience);
  // If the master cannot be told now, a later heartbeat tells it.
  void Leave(uint64_t member_id, const std::string& reason);

 private:
  absl::Status Register(const Patience& patience);
  void Run(const std::stop_token& stop);
  absl::Status Beat(const std::stop_token& stop);
  void NoteLeaving(uint64_t member_id, const std::string& reason);
  // Calls the master with the unconfirmed leavings added to `request`.
  template <typename Request>
  auto CallWithLeavings(Request request, const Patience& patience);

  MasterClient& master_;
  const v1::Worker self_;
  Listener& listener_;

  // Start's, and then the heartbeat thread's.
  Nanos heartbeat_timeout_{};
  uint64_t seen_news_ = 0;

  std::mutex mutex_;
  std::map<uint64_t, std::string> unconfirmed_leavings_;

  std::jthread thread_;
};

}  // namespace tensorferry
