// A call is an arrival and its answer, each of which may carry bytes. Both travel as messages on
// channels of their own, so they have every transport, flow control and buffer safety for free.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "dataplane/engine/progress_engine.h"
#include "dataplane/link/receive_channel.h"
#include "dataplane/link/send_channel.h"

namespace tensorferry {

// A message's name says which part of a call it is, and its step which call.
inline constexpr char kRequestPart[] = "ask";
inline constexpr char kCancelPart[] = "cancel";
inline constexpr char kAnswerPart[] = "answer";
inline constexpr char kErrorPart[] = "error";

Envelope CallEnvelope(const char* part, int64_t call, std::string meta, uint64_t size);

std::string EncodeError(const absl::Status& status);
absl::Status DecodeError(std::string_view meta);

// Sends a part that has no bytes, and whose fate nobody awaits. Safe inside a channel's callbacks.
void PostCallPart(ProgressEngine& engine, std::shared_ptr<SendChannel> channel, const char* part,
                  int64_t call, std::string meta = {});

// Lands one part's bytes. Used under the engine's lock.
class PayloadReceiver {
 public:
  using Done = std::function<void(const absl::Status&)>;

  // Calls `done` once, maybe at once, when nothing writes `destination` any more.
  void Start(std::unique_ptr<Arrival> arrival, const Payload& destination, Done done);
  // With OK, the bytes have all come. Only the first call counts.
  void End(const absl::Status& status, const absl::Status& for_peer);
  bool busy() const { return done_ != nullptr; }

 private:
  std::unique_ptr<Arrival> arrival_;
  Done done_;
};

}  // namespace tensorferry
