// When one part of a step fails, the step is aborted on every worker. The errors that the abort
// causes may reach the caller first, so they are marked as secondary, and Step waits for the cause.
#pragma once

#include <memory>
#include <string>

#include "base/status.h"
#include "proto/peer.pb.h"
#include "runtime/calls/peer_call.h"
#include "runtime/session/session_port.h"

namespace tensorferry {

// Pass it on only in ways that keep its mark, such as WithContext.
inline absl::Status FailedElsewhere() {
  return AsSecondary(absl::AbortedError("the step failed elsewhere"));
}

// Sends `request` to `worker`, and ignores the answer.
inline void SendOneWay(const std::shared_ptr<ProgressEngine>& engine, SessionPort& port,
                       const std::string& worker, const v1::PeerRequest& request) REQUIRES_ENGINE {
  port.Continue(*std::make_shared<PeerCall>(engine, request.SerializeAsString(), "tell"), worker,
                absl::Seconds(60));
}

inline v1::PeerRequest AbortRequest(int64_t step) {
  v1::PeerRequest request;
  request.set_abort_step(step);
  return request;
}

}  // namespace tensorferry
