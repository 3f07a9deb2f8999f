#pragma once

#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include <grpcpp/alarm.h>

#include "base/clock.h"
#include "base/mutex.h"
#include "base/net/host_lookup.h"
#include "control/rpc/rpc_channel.h"

namespace tensorferry {

// A server's HOST:PORT, and a channel to where that leads now. Any thread may use it.
//
// It resolves names itself, because gRPC's resolver knows only DNS and /etc/hosts, and not the
// other sources in nsswitch.conf. gRPC's own switch to getaddrinfo affects the whole process.
class RpcTarget {
 public:
  // `trust` must outlive it.
  RpcTarget(const std::string& address, const Trust& trust, KeepAlive keep_alive = KeepAlive::kNo);

  // Whether the address is numeric. Channel then succeeds at once, and always with the same one.
  bool is_fixed() const { return is_fixed_; }

  // Looks the name up in the background, unless the channel is connected. The returned limit is
  // exhausted when it is time to call Channel.
  WaitLimit Refresh();
  // Does not block. After a failed or slow lookup, the last addresses stay in use.
  absl::StatusOr<RpcChannel> Channel();
  // Calls both, and waits in between.
  absl::StatusOr<RpcChannel> AwaitChannel(const WaitLimit& wait_limit);

  // After a call on `channel` has ended with `failure`: an error if that is because the two ends'
  // credentials differ. It blocks while it tries a handshake with the server.
  absl::Status Diagnose(const RpcChannel& channel, const grpc::Status& failure,
                        const WaitLimit& wait_limit);

 private:
  bool IsConnected() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void TakeFinishedLookup() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Use(const absl::StatusOr<std::vector<HostPort>>& found)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const absl::StatusOr<HostPort> address_;
  const Trust& trust_;
  const KeepAlive keep_alive_;
  const bool is_fixed_;

  Mutex mutex_;
  absl::StatusOr<RpcChannel> channel_ ABSL_GUARDED_BY(mutex_);
  RpcRoute route_ ABSL_GUARDED_BY(mutex_);
  std::optional<HostLookup> lookup_ ABSL_GUARDED_BY(mutex_);
  Instant next_lookup_ ABSL_GUARDED_BY(mutex_);
};

// Waits for RpcTarget::Refresh without a thread: posts `tag` to `queue` when either limit is
// exhausted.
class LookupAlarm {
 public:
  LookupAlarm(const WaitLimit& lookup, const WaitLimit& caller, grpc::CompletionQueue* queue,
              void* tag);

 private:
  struct Ring {
    void operator()() const { alarm->Cancel(); }  // A cancelled alarm posts its tag at once.
    grpc::Alarm* alarm;
  };

  grpc::Alarm alarm_;
  std::optional<std::stop_callback<Ring>> on_finished_;
  std::optional<std::stop_callback<Ring>> on_cancelled_;
};

}  // namespace tensorferry
