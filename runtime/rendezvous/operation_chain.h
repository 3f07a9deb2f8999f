#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "runtime/rendezvous/operation.h"
#include "runtime/session/session_port.h"

namespace tensorferry {

// Operations with one peer, one after another, under one deadline and with one outcome.
class OperationChain : public Completion, public std::enable_shared_from_this<OperationChain> {
 public:
  struct Step {
    std::shared_ptr<Operation> operation;
    bool may_fail = false;
    const char* context = nullptr;  // For its error.
  };

  OperationChain(std::shared_ptr<ProgressEngine> engine, std::shared_ptr<SessionPort> port,
                 std::string peer, std::deque<Step> steps)
      : Completion(std::move(engine)),
        port_(std::move(port)),
        peer_(std::move(peer)),
        steps_(std::move(steps)) {}

  // Under the lock.
  void Begin(absl::Duration timeout);
  void Interrupt(const absl::Status& status, const absl::Status& for_peer) override;

 private:
  void Advance();

  const std::shared_ptr<SessionPort> port_;
  const std::string peer_;
  std::deque<Step> steps_;  // The first is under way.
  Instant deadline_;
};

}  // namespace tensorferry
