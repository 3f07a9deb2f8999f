#include "runtime/calls/call_message.h"

#include "base/status.h"

namespace tensorferry {
namespace {

struct Parcel : Outgoing {
  explicit Parcel(ProgressEngine& engine) : engine(engine) {}
  void OnSent(const absl::Status& /*status*/, bool /*may_have_arrived*/) override {
    engine.Retire(std::move(self));
  }

  ProgressEngine& engine;
  std::shared_ptr<Parcel> self;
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
  return static_cast<char>(status.code()) + std::string(status.message());
}

absl::Status DecodeError(std::string_view meta) {
  return meta.empty() ? RemoteError(0, "") : RemoteError(meta[0], meta.substr(1));
}

void Post(ProgressEngine& engine, std::shared_ptr<SendChannel> channel, const char* part,
          int64_t call, std::string meta) {
  auto parcel = std::make_shared<Parcel>(engine);
  parcel->envelope = CallEnvelope(part, call, std::move(meta), 0);
  parcel->urgent = true;
  engine.Defer([parcel, channel = std::move(channel)] {
    if (channel->closed()) return;
    parcel->self = parcel;
    channel->Send(*parcel);
  });
}

void Intake::Start(std::unique_ptr<Arrival> arrival, const Payload& destination, Done done) {
  if (arrival->eager() && (destination.at_hand() || destination.size() == 0)) {
    const absl::Status status = destination.CheckWritable(arrival->bytes());
    if (status.ok()) destination.Unpack(0, arrival->bytes());
    return done(status);
  }
  done_ = std::move(done);
  arrival_ = std::move(arrival);
  arrival_->Pull(destination);
}

void Intake::End(const absl::Status& status, const absl::Status& for_peer) {
  if (arrival_ == nullptr) return;
  if (!status.ok()) arrival_->Reject(for_peer);
  std::exchange(arrival_, nullptr)->ReleaseDestination([this, status](const absl::Status& writes) {
    std::exchange(done_, nullptr)(status.ok() ? writes : status);
  });
}

}  // namespace tensorferry
