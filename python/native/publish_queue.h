#pragma once

#include <memory>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace tensorferry::python {

// Makes a session's publishes of each name take effect in the order of their calls, on whichever
// threads they run. A version that came after a higher one would look like a restart.
class PublishQueue {
  struct State;

 public:
  // One call's place, until it leaves or is destroyed.
  class Place {
   public:
    Place(std::shared_ptr<State> state, std::string name);
    ~Place() { Leave(); }
    Place(const Place&) = delete;
    Place& operator=(const Place&) = delete;

    const std::string& name() const { return name_; }
    // Waits until the earlier calls have left, and returns what remains of the timeout.
    absl::StatusOr<absl::Duration> AwaitTurn(absl::Duration timeout,
                                             const std::stop_token& cancel) const;
    void Leave() const;

   private:
    const std::shared_ptr<State> state_;
    const std::string name_;
  };

  PublishQueue();
  std::shared_ptr<Place> Join(std::string name) const;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace tensorferry::python
