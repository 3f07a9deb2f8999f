#pragma once

#include <memory>
#include <string>

#include "runtime/rendezvous/operation.h"

namespace tensorferry {

// The way into a session for what may outlive it. Used under the engine's lock.
class SessionPort {
 public:
  SessionPort(Rendezvous& rendezvous, std::string session)
      : rendezvous_(&rendezvous), session_(std::move(session)) {}

  // Null once the session is over, and `ending` then says why.
  Rendezvous* rendezvous() const { return rendezvous_; }
  const absl::Status& ending() const { return ending_; }
  // Needs no lock.
  const std::string& session() const { return session_; }

  // Each begins the operation or refuses it. The second is for a later step of something that is
  // under way, which a draining worker still takes.
  void Begin(Operation& operation, const std::string& peer, absl::Duration timeout);
  void Continue(Operation& operation, const std::string& peer, absl::Duration timeout);

  void Close(absl::Status ending) {
    rendezvous_ = nullptr;
    ending_ = std::move(ending);
  }

 private:
  Rendezvous* rendezvous_;
  const std::string session_;
  absl::Status ending_;
};

}  // namespace tensorferry
