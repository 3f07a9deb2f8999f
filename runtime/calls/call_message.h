// A call is an RPC between workers: a request and its answer, each of which may carry a payload.
// Both are data-plane messages, so they get its transports, flow control and buffer safety.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "dataplane/engine/progress_engine.h"
#include "dataplane/link/receive_channel.h"
#include "dataplane/link/send_channel.h"

namespace tensorferry {

// A message's key names the part of a call, and its step is the call's id.
inline constexpr char kRequestPart[] = "ask";
inline constexpr char kCancelPart[] = "cancel";
inline constexpr char kAnswerPart[] = "answer";
inline constexpr char kErrorPart[] = "error";

Envelope CallEnvelope(const char* part, int64_t call, std::string meta, uint64_t size);

// An error keeps its secondary mark. It loses its hint, which only a local caller could act on.
std::string EncodeError(const absl::Status& status);
absl::Status DecodeError(std::string_view meta);

// Sends a part without a payload and ignores the outcome. Safe inside a channel's callbacks.
void PostCallPart(ProgressEngine& engine, std::shared_ptr<SendChannel> channel, const char* part,
                  int64_t call, std::string meta = {}) REQUIRES_ENGINE;

// Receives the payload of a request or an answer, for the call that owns it.
class PayloadReceiver {
 public:
  using Done = std::function<void(const absl::Status&)>;

  // Calls `done` once, maybe at once, when nothing writes `destination` any more.
  void Start(std::unique_ptr<IncomingMessage> arrival, const Payload& destination, Done done)
      REQUIRES_ENGINE;
  // OK means that all the bytes have arrived. Only the first call counts.
  void End(const absl::Status& status, const absl::Status& for_peer) REQUIRES_ENGINE;
  bool busy() const REQUIRES_ENGINE { return done_ != nullptr; }

 private:
  std::unique_ptr<IncomingMessage> arrival_;
  Done done_;
};

}  // namespace tensorferry
