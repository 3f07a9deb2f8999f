#include "python/native/publish_queue.h"

#include <condition_variable>
#include <list>
#include <map>

#include "base/clock.h"
#include "base/mutex.h"

namespace tensorferry::python {

struct PublishQueue::State {
  Mutex mutex;
  std::condition_variable_any changed;
  std::map<std::string, std::list<const Place*>> places ABSL_GUARDED_BY(mutex);  // By name.
};

PublishQueue::PublishQueue() : state_(std::make_shared<State>()) {}

std::shared_ptr<PublishQueue::Place> PublishQueue::Join(std::string name) const {
  return std::make_shared<Place>(state_, std::move(name));
}

PublishQueue::Place::Place(std::shared_ptr<State> state, std::string name)
    : state_(std::move(state)), name_(std::move(name)) {
  const MutexLock lock(state_->mutex);
  state_->places[name_].push_back(this);
}

absl::StatusOr<absl::Duration> PublishQueue::Place::AwaitTurn(absl::Duration timeout,
                                                              const std::stop_token& cancel) const {
  State& state = *state_;
  const auto is_first = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(state.mutex) {
    const auto found = state.places.find(name_);
    return found == state.places.end() || found->second.front() == this;
  };
  const MutexLock lock(state.mutex);
  if (is_first()) return timeout;
  const WaitLimit wait_limit{After(timeout), cancel};
  if (state.changed.wait_until(state.mutex, cancel, wait_limit.deadline, is_first))
    return TimeUntil(wait_limit.deadline);
  return wait_limit.GaveUp("an earlier publish of that name was still under way");
}

void PublishQueue::Place::Leave() const {
  const MutexLock lock(state_->mutex);
  const auto found = state_->places.find(name_);
  if (found == state_->places.end() || found->second.remove(this) == 0) return;
  if (found->second.empty()) state_->places.erase(found);
  state_->changed.notify_all();
}

}  // namespace tensorferry::python
