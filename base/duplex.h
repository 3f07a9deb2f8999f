#pragma once

#include <functional>

#include "absl/status/status.h"

namespace tensorferry {

// One end of an ordered two-way stream of messages. The control plane implements it over gRPC, and
// the data plane sets links up through it, so neither includes the other. No method blocks or runs
// a callback.
template <typename Message>
class Duplex {
 public:
  virtual ~Duplex() = default;

  // Call first, and once. The callbacks run one at a time on another thread; `on_end` runs last,
  // with the reason, which is never OK.
  virtual void Start(std::function<void(Message)> on_message,
                     std::function<void(absl::Status)> on_end) = 0;
  virtual void Write(Message message) = 0;
  // May be called again. The server's `reason` reaches the client, but not the other way round.
  virtual void Close(const absl::Status& reason) = 0;
};

}  // namespace tensorferry
