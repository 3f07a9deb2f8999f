#include "tests/soak/traffic.h"

#include "base/system.h"
#include "tensorferry/errors.h"

namespace tensorferry::soak {
namespace {

using namespace std::chrono_literals;

constexpr uint8_t kBlank = 0xa5;

}  // namespace

void Flow::Require(bool condition, const std::string& otherwise) const {
  if (condition) return;
  throw std::runtime_error(absl::StrCat(size_, " bytes with ", peer_, ": ", otherwise));
}

void Flow::Step(TestSession& session, std::mt19937_64& random) {
  if (busy_ && done()) End();
  if (busy_) {
    if (random() % 500 == 0) Cancel();
    Require(Now() < After(kTimeout + kLongWait, began_), "a transfer hangs past its deadline");
  } else if (Now() >= next_try_) {
    busy_ = true;
    began_ = Now();
    Begin(session, random);
  }
}

void Flow::End() {
  busy_ = false;
  const absl::Status status = TakeResult();
  ++(status.ok() ? successes_ : failures_);
  if (status.ok()) return;
  next_try_ = Now() + 20ms;
  Require(absl::IsUnavailable(status) || absl::IsAborted(status) || absl::IsCancelled(status),
          "no fault explains " + status.ToString());
}

void Flow::Finish() {
  if (!busy_) return;
  Cancel();
  Require(Eventually([this] { return done(); }), "a cancelled transfer hangs");
  End();
}

void SendFlow::Restart() { label_ = {RandomId()}; }

void SendFlow::Begin(TestSession& session, std::mt19937_64& random) {
  source_ = Pattern(size_, label_.epoch + ++label_.number);
  TensorView view = View(source_);
  if (!TensorsAreOnGpu() && random() % 2 == 0) {
    if (mapped_.data() == nullptr || random() % 4 == 0)
      mapped_ = Must(worker_.Empty(view.dtype, view.shape));
    std::ranges::copy(source_, mapped_.data<uint8_t>());
    view = mapped_.view();
  }
  sent_ = session.Send(key(), view,
                       {.to = peer_,
                        .meta = std::string(reinterpret_cast<const char*>(&label_), sizeof(label_)),
                        .timeout = kTimeout});
}

absl::Status SendFlow::TakeResult() {
  absl::Status status = sent_.Wait();
  // Whatever is read from now on is wrong, and its receiver would say so.
  std::fill(source_.begin(), source_.end(), kBlank);
  if (mapped_.data() != nullptr) std::fill_n(mapped_.data<uint8_t>(), size_, kBlank);
  std::swap(source_, previous_source_);
  if (status.ok()) label_.last_ok = label_.number;
  if (!status.ok() && !MayHaveArrived(status)) label_.last_undelivered = label_.number;
  return status;
}

ReceiveFlow::ReceiveFlow(std::string peer, size_t size)
    : Flow(std::move(peer), size),
      blank_(size, kBlank),
      destination_(blank_),
      after_success_(2, blank_),
      after_failure_(4, blank_) {}

void ReceiveFlow::Begin(TestSession& session, std::mt19937_64& random) {
  const RecvOptions options{.source = peer_, .timeout = kTimeout};
  allocates_ = random() % 4 == 0;
  Require(destination_ == blank_, "a buffer was written while it was not lent");
  received_ =
      allocates_ ? session.Recv(key(), options) : session.Recv(key(), View(destination_), options);
}

absl::Status ReceiveFlow::TakeResult() {
  const absl::StatusOr<Message> message = received_.Wait();
  if (message.ok()) CheckMessage(*message);
  // One that was cut off part-way is the likeliest to be written late, so it is watched longest.
  if (!allocates_) RotateDestination(message.ok() ? after_success_ : after_failure_);
  return message.status();
}

void ReceiveFlow::CheckMessage(const Message& message) {
  MessageLabel label;
  Require(message.meta.size() == sizeof(label), "wrong metadata");
  std::memcpy(static_cast<void*>(&label), message.meta.data(), sizeof(label));
  const Data expected = Pattern(size_, label.epoch + label.number);
  Require(allocates_ ? BytesOf(message.tensor) == expected : destination_ == expected,
          "wrong bytes");
  if (label.epoch == last_.epoch) {
    Require(label.number > last_.number, "a message came twice or out of order");
    Require(label.last_ok <= last_.number, "a message whose send was OK was lost");
    Require(label.last_undelivered != last_.number, "a surely undelivered message had arrived");
  }
  last_ = label;
}

void ReceiveFlow::RotateDestination(std::deque<Data>& returned) {
  destination_ = blank_;
  returned.push_back(std::exchange(destination_, std::move(returned.front())));
  returned.pop_front();
  Require(destination_ == blank_, "a buffer was written after its receive was done");
}

void ReceiveFlow::CheckReturnedBuffers() const {
  for (const Data& buffer : after_failure_) {
    Require(buffer == blank_, "a buffer was written after its receive had failed");
  }
}

}  // namespace tensorferry::soak
