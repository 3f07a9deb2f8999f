// When a part of a step fails, the step is aborted everywhere. The errors that this causes must not
// hide the first, so they all have one phrase, which survives any number of hops and contexts.
#pragma once

#include <memory>
#include <string>

#include "absl/strings/match.h"

#include "proto/peer.pb.h"
#include "runtime/calls/peer_call.h"
#include "runtime/session/session_port.h"

namespace tensorferry {

inline absl::Status FailedElsewhere() { return absl::AbortedError("the step failed elsewhere"); }

inline bool IsConsequence(const absl::Status& status) {
  return absl::StrContains(status.message(), FailedElsewhere().message());
}

// Asks, and does not wait for the answer. Used under the engine's lock.
inline void Tell(const std::shared_ptr<ProgressEngine>& engine, SessionPort& port,
                 const std::string& worker, const v1::PeerRequest& request) {
  port.Continue(*std::make_shared<PeerCall>(engine, request.SerializeAsString(), "tell"), worker,
                absl::Seconds(60));
}

inline v1::PeerRequest AbortRequest(int64_t step) {
  v1::PeerRequest request;
  request.set_abort_step(step);
  return request;
}

}  // namespace tensorferry
