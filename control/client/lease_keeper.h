#pragma once

#include <map>
#include <string>
#include <thread>

#include "base/mutex.h"
#include "control/client/master_client.h"
#include "proto/control.pb.h"

namespace tensorferry {

// Renews the leases of a client's sessions, on a thread of its own, until the sessions end. The
// Client owns it. Any thread may call it.
class LeaseKeeper {
 public:
  // It throws if the thread cannot start: see CatchExhaustion.
  explicit LeaseKeeper(MasterClient& master)
      : master_(master), thread_([this](const std::stop_token& stop) { Run(stop); }) {}

  void Hold(const v1::Session& session);

 private:
  struct Held {
    uint64_t id;
    absl::Duration lease;
  };

  void Run(const std::stop_token& stop);

  MasterClient& master_;
  Mutex mutex_;
  CondVar added_;
  bool any_added_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<std::string, Held> held_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace tensorferry
