#include "runtime/rendezvous/operation.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "devices/device_manager.h"
#include "tensorferry/errors.h"

namespace tensorferry {

Operation::Operation(std::shared_ptr<ProgressEngine> engine)
    : Completion(std::move(engine)),
      deadline_(this->engine(), [this]() REQUIRES_ENGINE { OnDeadline(); }) {}

void Operation::Begin(Rendezvous& rendezvous, const Endpoint& endpoint, absl::Duration timeout) {
  self_ = shared_from_this();
  rendezvous_ = &rendezvous;
  endpoint_ = endpoint;
  place_ = peer().operations.insert(peer().operations.end(), this);
  timeout_ = timeout;
  begun_at_ = Now();
  deadline_.Set(After(timeout, begun_at_));
}

std::string Operation::DescribeWithPeer() const {
  return absl::StrCat(Describe(), " ", DescribePeer());
}

std::string Operation::ExplainWait() const {
  const std::string near_miss = DescribeNearMiss();
  return absl::StrCat(DescribeCause(), near_miss.empty() ? "" : ", but ", near_miss);
}

std::string Operation::DescribeCause() const {
  if (!peer().departure.ok()) return std::string(peer().departure.message());
  if (!peer().is_anyone && !peer().present()) {
    return absl::StrCat(peer().text, " has not joined the session");
  }
  if (peer().link != nullptr && !peer().link->is_up()) {
    return absl::StrCat("the link to ", peer().address.address, " is still being set up");
  }
  return DescribeWait();
}

void Operation::OnDeadline() {
  Interrupt(Error(absl::StatusCode::kDeadlineExceeded, "timed out after ",
                  absl::FormatDuration(timeout_), ": ", ExplainWait()),
            absl::AbortedError("the other end timed out"));
}

absl::Status Operation::CheckPeerDevice() const {
  const std::vector<DeviceId>& devices = peer().devices;
  if (!peer_device() ||
      std::find(devices.begin(), devices.end(), *peer_device()) != devices.end()) {
    return absl::OkStatus();
  }
  return NoSuchDevice(peer().name, *peer_device(), devices);
}

absl::Status Operation::InContext(const absl::Status& status, std::string_view peer,
                                  std::string_view session) const {
  return WithContext(absl::StrCat(Describe(), " ", Absl(peer), " in session ", Quoted(session)),
                     status);
}

void Operation::Refuse(const absl::Status& status, std::string_view peer,
                       std::string_view session) {
  ConcludeRefused(InContext(AsRefusal(status), Quoted(peer), session));
}

// Not inlined, so that Finish stays small. Flattening saves a quarter of the instructions.
[[gnu::noinline, gnu::flatten]] void Operation::Record(const absl::Status& status) {
  if (!status.ok() && IsEndOfStream(status)) return;
  const Summary summary = Summarise();
  Event event{.begin = begun_at_,
              .step = summary.key != nullptr ? summary.key->step : 0,
              .bytes = summary.bytes,
              .activity = summary.activity,
              .code = status.ok() ? uint8_t{0} : Event::CodeOf(status)};
  Peer& other = summary.source != nullptr ? *summary.source : peer();
  if (summary.key != nullptr) return other.Record(engine(), event, summary.key->name);
  other.Record(engine(), event, engine().timeline().on() ? DescribeWithPeer() : "");
}

void Operation::Finish(const absl::Status& status) {
  if (engine().recording()) Record(status);
  deadline_.Cancel();
  peer().operations.erase(place_);
  Conclude(status.ok() ? status : InContext(status, DescribePeer(), peer().session));
  engine().Retire(std::move(endpoint_.peer));
  engine().Retire(std::move(self_));
}

}  // namespace tensorferry
