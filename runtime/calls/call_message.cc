#include "runtime/calls/call_message.h"

#include "base/status.h"

namespace tensorferry {
namespace {

struct DetachedMessage : OutgoingMessage {
  explicit DetachedMessage(ProgressEngine& engine) : engine(engine) {}
  void OnSent(const absl::Status&, bool /*may_have_arrived*/) override REQUIRES_ENGINE {
    engine.Retire(std::move(self));
  }

  ProgressEngine& engine;
  std::shared_ptr<DetachedMessage> self;
};

}  // namespace

Envelope CallEnvelope(const char* part, int64_t call, std::string meta, uint64_t size) {
  Envelope envelope;
  envelope.key = {part, call};
  envelope.kind = Envelope::Kind::kCall;
  envelope.meta = std::move(meta);
  envelope.tensors.push_back({"", DType::kUInt8, {static_cast<int64_t>(size)}});
  envelope.payload_size = size;
  return envelope;
}

std::string EncodeError(const absl::Status& status) {
  return static_cast<char>(WireCode(status)) + std::string(WithoutHint(status).message());
}

absl::Status DecodeError(std::string_view meta) {
  if (meta.empty()) return RemoteError(0, "");
  return RemoteError(static_cast<uint8_t>(meta[0]), meta.substr(1));
}

void PostCallPart(ProgressEngine& engine, std::shared_ptr<SendChannel> channel, const char* part,
                  int64_t call, std::string meta) {
  auto message = std::make_shared<DetachedMessage>(engine);
  message->envelope = CallEnvelope(part, call, std::move(meta), 0);
  message->urgent = true;
  engine.Defer([message, channel = std::move(channel)]() REQUIRES_ENGINE {
    if (channel->closed()) return;
    message->self = message;
    channel->Send(*message);
  });
}

void PayloadReceiver::Start(std::unique_ptr<IncomingMessage> arrival, const Payload& destination,
                            Done done) {
  if (arrival->eager() && (destination.at_hand() || destination.size() == 0)) {
    const absl::Status status = destination.CheckWritable(arrival->bytes());
    if (status.ok()) destination.Unpack(0, arrival->bytes());
    return done(status);
  }
  done_ = std::move(done);
  arrival_ = std::move(arrival);
  arrival_->Pull(destination);
}

void PayloadReceiver::End(const absl::Status& status, const absl::Status& for_peer) {
  if (arrival_ == nullptr) return;
  if (!status.ok()) arrival_->Reject(for_peer);
  std::exchange(arrival_, nullptr)
      ->ReleaseDestination([this, status](const absl::Status& writes) REQUIRES_ENGINE {
        std::exchange(done_, nullptr)(status.ok() ? writes : status);
      });
}

}  // namespace tensorferry
