#pragma once

#include <functional>

#include "absl/status/status.h"

namespace tensorferry {

// An ordered two-way stream of messages. It lets the data plane talk over a control-plane
// connection without either knowing the other. No method blocks or calls back.
template <typename Message>
class Duplex {
 public:
  virtual ~Duplex() = default;

  // Call first, and once. The callbacks run one at a time on another thread; `on_end` runs last,
  // with the reason, which is never OK.
  virtual void Start(std::function<void(Message)> on_message,
                     std::function<void(absl::Status)> on_end) = 0;
  virtual void Write(Message message) = 0;
  // Repeatable. The dialling end learns the answering end's `reason`, but not the other way round.
  virtual void Close(const absl::Status& reason) = 0;
};

}  // namespace tensorferry
