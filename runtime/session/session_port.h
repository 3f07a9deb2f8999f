#pragma once

#include <string>

#include "runtime/rendezvous/operation.h"

namespace tensorferry {

// A reference to a session's Rendezvous that stays safe to use after the session has ended. Pools,
// publications, steps and tasks share it.
class SessionPort {
 public:
  SessionPort(Rendezvous& rendezvous, std::string session)
      : rendezvous_(&rendezvous), session_(std::move(session)) {}

  // Null once the session is over, and `ending` then says why.
  Rendezvous* rendezvous() const REQUIRES_ENGINE { return rendezvous_; }
  const absl::Status& ending() const REQUIRES_ENGINE { return ending_; }
  const std::string& session() const { return session_; }

  // As in Rendezvous, except that an error ends the operation instead of being returned.
  void Begin(Operation& operation, const std::string& peer, absl::Duration timeout) REQUIRES_ENGINE;
  void Continue(Operation& operation, const std::string& peer, absl::Duration timeout)
      REQUIRES_ENGINE;

  void Close(absl::Status ending) REQUIRES_ENGINE {
    rendezvous_ = nullptr;
    ending_ = std::move(ending);
  }

 private:
  Rendezvous* rendezvous_ GUARDED_BY_ENGINE;
  const std::string session_;
  absl::Status ending_ GUARDED_BY_ENGINE;
};

}  // namespace tensorferry
