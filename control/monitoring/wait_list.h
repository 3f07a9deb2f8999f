#pragma once

#include <string>

#include "absl/functional/function_ref.h"

#include "base/clock.h"
#include "base/text.h"
#include "control/monitoring/oldest.h"
#include "proto/control.pb.h"

namespace tensorferry {

// Counts what is waiting on one server, and describes the oldest. One is made for each report.
class WaitList {
 public:
  struct Description {
    std::string worker;
    std::string session;
    std::string what;
    std::string cause;
  };

  void Add(Instant since, absl::FunctionRef<Description()> describe) {
    oldest_.Add(since, describe);
  }

  v1::Waits ToProto(Instant now) const {
    v1::Waits waits;
    waits.set_count(oldest_.count());
    for (const auto& [since, description] : oldest_.items()) {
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
  Oldest<Description> oldest_;
};

}  // namespace tensorferry
