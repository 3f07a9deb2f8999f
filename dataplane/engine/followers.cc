#include "dataplane/engine/followers.h"

namespace tensorferry {

void Followers::Wait(const void* key, Instant deadline, absl::FunctionRef<bool()> done) {
  Follower self{key};
  const MutexLock lock(mutex_);
  waiting_.push_back(&self);
  self.woken.WaitUntil(mutex_, deadline, done);
  std::erase(waiting_, &self);
}

void Followers::Wake(const void* key) {
  const MutexLock lock(mutex_);
  for (Follower* follower : waiting_) {
    if (follower->key == key) follower->woken.NotifyOne();
  }
}

void Followers::WakeAll() {
  const MutexLock lock(mutex_);
  for (Follower* follower : waiting_) follower->woken.NotifyOne();
}

}  // namespace tensorferry
