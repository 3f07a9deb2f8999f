#pragma once

#include <map>
#include <string>

#include "absl/functional/function_ref.h"

#include "base/clock.h"
#include "base/text.h"
#include "proto/control.pb.h"

namespace tensorferry {

// Counts what is waiting on one server, and describes the oldest. One is made for each report.
class WaitList {
 public:
  static constexpr size_t kMaxListed = 100;

  struct Description {
    std::string worker;
    std::string session;
    std::string what;
    std::string cause;
  };

  void Add(Instant since, absl::FunctionRef<Description()> describe) {
    if (++count_ > kMaxListed) {
      if (since >= oldest_.rbegin()->first) return;
      oldest_.erase(std::prev(oldest_.end()));
    }
    oldest_.emplace(since, describe());
  }

  v1::Waits ToProto(Instant now) const {
    v1::Waits waits;
    waits.set_count(count_);
    for (const auto& [since, description] : oldest_) {
      v1::Wait& wait = *waits.add_oldest();
      wait.set_worker(description.worker);
      wait.set_session(description.session);
      wait.set_what(Printable(description.what));
      wait.set_cause(Printable(description.cause));
      wait.set_waited_ns((now - since).count());
    }
    return waits;
  }

 private:
  size_t count_ = 0;
  std::multimap<Instant, Description> oldest_;
};

}  // namespace tensorferry
