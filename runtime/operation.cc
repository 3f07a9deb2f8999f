#include "runtime/operation.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "devices/device_manager.h"

namespace tensorferry {

Operation::Operation(std::shared_ptr<ProgressEngine> engine)
    : Completion(std::move(engine)), deadline_(this->engine(), [this] { OnDeadline(); }) {}

void Operation::Begin(Rendezvous& rendezvous, const Endpoint& endpoint, absl::Duration timeout) {
  self_ = shared_from_this();
  rendezvous_ = &rendezvous;
  endpoint_ = endpoint;
  place_ = peer().operations.insert(peer().operations.end(), this);
  timeout_ = timeout;
  deadline_.Set(After(timeout));
}

void Operation::OnDeadline() {
  std::string cause = DescribeWait();
  if (!peer().is_anyone && !peer().present() && peer().departure.ok()) {
    cause = absl::StrCat(peer().text, " has not joined the session");
  } else if (peer().link != nullptr && !peer().link->is_up()) {
    cause = absl::StrCat("the link to ", peer().address.address, " is still being set up");
  }
  Interrupt(Error(absl::StatusCode::kDeadlineExceeded, "timed out after ",
                  absl::FormatDuration(timeout_), ": ", cause),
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
  Conclude(InContext(AsRefusal(status), Quoted(peer), session));
}

void Operation::Finish(const absl::Status& status) {
  deadline_.Cancel();
  peer().operations.erase(place_);
  Conclude(status.ok() ? status : InContext(status, peer().text, peer().session));
  engine().Retire(std::move(endpoint_.peer));
  engine().Retire(std::move(self_));
}

}  // namespace tensorferry
