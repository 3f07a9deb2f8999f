#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "runtime/rendezvous/operation.h"
#include "runtime/session/session_port.h"

namespace tensorferry {

// Runs operations with one peer in sequence, under one deadline and behind one future. It runs
// under the engine lock and keeps itself alive until the last has finished.
class OperationChain : public Completion, public std::enable_shared_from_this<OperationChain> {
 public:
  struct Step {
    std::shared_ptr<Operation> operation;
    bool may_fail = false;
    const char* context = nullptr;                // Prefixed to the step's error.
    std::function<bool()> is_needless = nullptr;  // Asked when its turn comes.
  };

  OperationChain(std::shared_ptr<ProgressEngine> engine, std::shared_ptr<SessionPort> port,
                 std::string peer, std::deque<Step> steps)
      : Completion(std::move(engine)),
        port_(std::move(port)),
        peer_(std::move(peer)),
        steps_(std::move(steps)) {}

  void Begin(absl::Duration timeout) REQUIRES_ENGINE;
  void Interrupt(const absl::Status& status, const absl::Status& for_peer) override REQUIRES_ENGINE;

 private:
  void Advance() REQUIRES_ENGINE;

  const std::shared_ptr<SessionPort> port_;
  const std::string peer_;
  std::deque<Step> steps_ GUARDED_BY_ENGINE;  // The first is under way.
  Instant deadline_ GUARDED_BY_ENGINE;
};

}  // namespace tensorferry
