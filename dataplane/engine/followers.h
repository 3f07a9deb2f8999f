#pragma once

#include <vector>

#include "absl/functional/function_ref.h"

#include "base/clock.h"
#include "base/mutex.h"

namespace tensorferry {

// The threads that wait while another polls. Each is woken only for what it waits for.
class Followers {
 public:
  // Sleeps until `done` or the deadline. Whoever makes it true then calls Wake with the same `key`.
  void Wait(const void* key, Instant deadline, absl::FunctionRef<bool()> done);
  void Wake(const void* key);
  void WakeAll();

 private:
  struct Follower {
    const void* key;
    CondVar woken = {};
  };

  Mutex mutex_;
  std::vector<Follower*> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorferry
