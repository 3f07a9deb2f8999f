#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "runtime/calls/served_call.h"

namespace tensorferry {

// Answers peers' reads of a message that this worker holds, or is still receiving. A Broadcasting
// or a Relay owns it, and uses it under the engine lock.
class PieceServer {
 public:
  explicit PieceServer(const Payload& message) : message_(message) {}

  // The call is answered once its piece is here.
  void Serve(ServedCall& call) REQUIRES_ENGINE;
  // The message's first `size` bytes are in place.
  void SetAvailable(uint64_t size) REQUIRES_ENGINE;
  // Fails every read, and runs `then` once none uses the message.
  void Close(ProgressEngine::Closure then) REQUIRES_ENGINE;

 private:
  void Answer(ServedCall& call) REQUIRES_ENGINE;

  const Payload& message_;
  uint64_t available_ = 0;
  bool closed_ = false;
  std::multimap<uint64_t, std::shared_ptr<ServedCall>> waiting_;  // By the end of their piece.
  CallSet calls_;
};

// The error for a read of a copy that this worker does not serve.
absl::Status NotRelaying();

}  // namespace tensorferry
