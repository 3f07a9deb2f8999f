#include "runtime/broadcast/broadcast.h"

#include <algorithm>
#include <bit>

#include "absl/container/flat_hash_set.h"

#include "base/status.h"
#include "base/system.h"
#include "base/text.h"
#include "runtime/rendezvous/rendezvous.h"
#include "runtime/rendezvous/worker_filter.h"
#include "tensorferry/errors.h"

namespace tensorferry {
namespace {

// Below this, the round trips of a chain cost more than the root's copies.
constexpr uint64_t kSmallestRelayed = 1 << 20;

// Each relay delays the rest by a piece, so all the delays add up to a small part of the whole.
uint64_t PieceSizeFor(uint64_t size, size_t receivers) {
  return std::bit_floor(std::clamp<uint64_t>(size / (32 * receivers), 128 << 10, 2 << 20));
}

// How long the first receiver to ask waits for the others, so that the chain is in the order of the
// list each time. A new order would need new links.
Nanos GatheringTimeFor(uint64_t size) {
  return std::chrono::milliseconds(std::min<uint64_t>(1 + size / (32 << 20), 20));
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ChooseReceivers(const std::vector<std::string>& to,
                                                         const std::vector<std::string>& others) {
  std::vector<std::string> chosen;
  absl::flat_hash_set<std::string> seen;
  absl::flat_hash_set<std::string> with_device;
  const auto add = [&](std::string name) {
    if (seen.insert(name).second) chosen.push_back(std::move(name));
  };
  for (const std::string& text : to) {
    if (text == kAny) return Invalid("only a receive can take any worker as its peer");
    FERRY_ASSIGN_OR_RETURN(const std::optional<WorkerFilter> filter, WorkerFilter::Parse(text));
    if (!filter) {
      FERRY_ASSIGN_OR_RETURN(const DeviceName name, DeviceName::Parse(text));
      FERRY_ASSIGN_OR_RETURN(const WorkerName worker, name.worker());
      FERRY_ASSIGN_OR_RETURN(const std::optional<DeviceId> device, name.device());
      add(worker.ToString() + (device ? ToString(*device) : ""));
      if (device) with_device.insert(worker.ToString());
      continue;
    }
    bool matched = false;
    for (const std::string& other : others) {
      FERRY_ASSIGN_OR_RETURN(const WorkerName worker, WorkerName::Parse(other));
      if (filter->Matches(worker)) add(other), matched = true;
    }
    if (!matched)
      return Error(absl::StatusCode::kNotFound, "no other member matches ", Quoted(text));
  }
  std::erase_if(chosen, [&](const std::string& name) { return with_device.contains(name); });
  return chosen;
}

// The top bits of the id are clear, so that the receivers' ids cannot wrap around.
Broadcasting::Broadcasting(const std::shared_ptr<ProgressEngine>& engine, Key&& key,
                           const std::string& meta)
    : Completion(engine),
      relay_id_(RandomId() >> 2U),
      message_(engine, std::move(key), meta),
      checksum_(*engine, message_.payload, [this]() REQUIRES_ENGINE { AnswerHeld(); }),
      gathering_(*engine, [this]() REQUIRES_ENGINE { FormChainIfDue(); }) {}

absl::Status Broadcasting::Begin(Rendezvous& rendezvous, std::vector<std::string> receivers,
                                 absl::Duration timeout) {
  if (rendezvous.draining()) return ShuttingDown();
  FERRY_RETURN_IF_ERROR(rendezvous.CheckStep(message_.envelope.key.step));
  FERRY_RETURN_IF_ERROR(message_.CheckDevices(rendezvous.devices()));
  if (receivers.empty()) return Conclude(absl::OkStatus()), absl::OkStatus();

  port_ = rendezvous.port();
  receivers_ = std::move(receivers);
  unfinished_ = receivers_.size();
  outcomes_.resize(receivers_.size());
  chain_ = RelayChain(receivers_.size());
  const bool relayed = receivers_.size() > 1 && message_.payload.size() >= kSmallestRelayed;
  if (relayed) {
    pieces_.SetAvailable(message_.payload.size());
    rendezvous.relays().Add(*this);
  }
  if (relayed && !message_.payload.earlier_work.empty()) {
    // Receivers would take a wait for the stream for a stalled relay. Its error reaches their
    // reads.
    stream_wait_.Start(engine(), message_.payload.earlier_work,
                       [this](const absl::Status&) REQUIRES_ENGINE {
                         stream_wait_.Cancel();
                         if (!held_.empty()) FormChainIfDue();
                       });
  }

  const std::string own_name = rendezvous.devices().worker().ToString();
  for (size_t i = 0; i < receivers_.size(); ++i) {
    SendOperation& send = *sends_.emplace_back(
        std::make_shared<SendOperation>(engine().shared_from_this(), Key(), ""));
    send.envelope = message_.envelope;
    send.payload = message_.payload;
    const bool to_itself = (receivers_[i] + "/").starts_with(own_name + "/");
    if (relayed && !to_itself) send.envelope.relay_id = relay_id_ + 1 + i;
    port_->Begin(send, receivers_[i], timeout);
    send.Then([self = shared_from_this(), i]() REQUIRES_ENGINE { self->OnSendEnded(i); });
  }
  return absl::OkStatus();
}

void Broadcasting::Refuse(const absl::Status& status, const std::string& session) {
  ConcludeRefused(WithContext(absl::StrCat("broadcast ", DescribeKey(message_.envelope.key),
                                           " in session ", Quoted(session)),
                              WithDelivery(status, /*may_have_arrived=*/false)));
}

void Broadcasting::Interrupt(const absl::Status& status, const absl::Status& for_peer) {
  for (const std::shared_ptr<SendOperation>& send : sends_) {
    if (send != nullptr && !send->done()) send->Interrupt(status, for_peer);
  }
}

void Broadcasting::OnFind(ServedCall& call) {
  const v1::FindRelay& find = call.request().find_relay();
  const uint64_t receiver = find.relay_id() - relay_id_ - 1;
  if (receiver >= sends_.size() || has_ended(receiver)) return call.Fail(NotRelaying());
  if (has_chain_) {
    return find.reason() == v1::FindRelay::WHOLE ? AnswerWhole(call, receiver)
                                                 : AnswerWithSource(call, receiver);
  }
  if (held_.empty()) gathering_.Set(Now() + GatheringTimeFor(message_.payload.size()));
  held_.emplace(receiver, call.shared_from_this());
  if (held_.size() >= unfinished_) gathering_.Cancel();
  FormChainIfDue();
}

void Broadcasting::FormChainIfDue() {
  if (gathering_.is_set() || stream_wait_.active()) return;
  has_chain_ = true;
  AnswerHeld();
}

void Broadcasting::AnswerHeld() {
  for (const auto& [receiver, call] : std::exchange(held_, {})) {
    if (!call->over()) OnFind(*call);
  }
}

void Broadcasting::AnswerWhole(ServedCall& call, size_t receiver) {
  chain_.Finish(receiver);
  v1::RelaySource answer;
  if (call.request().find_relay().wants_checksum()) {
    const auto& checksum = checksum_.result();
    if (!checksum) return void(held_.emplace(receiver, call.shared_from_this()));
    if (!checksum->ok()) return call.Fail(checksum->status());
    answer.set_checksum(**checksum);
  }
  for (const size_t reader : chain_.ReadersOf(receiver)) {
    if (!has_ended(reader)) answer.add_readers(sends_[reader]->peer().member_id);
  }
  call.Answer(answer.SerializeAsString());
}

void Broadcasting::AnswerWithSource(ServedCall& call, size_t receiver) {
  const v1::FindRelay& find = call.request().find_relay();
  sends_[receiver]->relayed = true;
  chain_.Join(receiver);
  if (find.reason() == v1::FindRelay::SOURCE_STALLED) chain_.OnStalled(receiver, Now());
  if (find.reason() == v1::FindRelay::SOURCE_FAILED) chain_.Bypass(receiver);

  const std::optional<size_t> source = chain_.SourceOf(receiver);
  v1::RelaySource answer;
  if (source) {
    answer.set_member(receivers_[*source]);
    checksum_.ExtendTo(message_.payload.size());
  }
  answer.set_relay_id(source ? relay_id_ + 1 + *source : relay_id_);
  answer.set_depth(chain_.DepthOf(receiver));
  answer.set_piece_size(PieceSizeFor(message_.payload.size(), receivers_.size()));
  call.Answer(answer.SerializeAsString());
}

void Broadcasting::OnSendEnded(size_t receiver) {
  chain_.Finish(receiver);
  outcomes_[receiver] = std::exchange(sends_[receiver], nullptr)->status();
  if (--unfinished_ > 0) return;
  stream_wait_.Cancel();
  gathering_.Cancel();
  AnswerHeld();
  if (Rendezvous* rendezvous = port_->rendezvous()) rendezvous->relays().Remove(*this);
  checksum_.Stop([self = shared_from_this()]() REQUIRES_ENGINE {
    self->pieces_.Close([self]() REQUIRES_ENGINE { self->Conclude(self->Outcome()); });
  });
}

absl::Status Broadcasting::Outcome() const {
  absl::Status first;
  bool may_have_arrived = false;
  std::vector<std::string> failed;
  for (size_t i = 0; i < sends_.size(); ++i) {
    const absl::Status& status = outcomes_[i];
    may_have_arrived |= MayHaveArrived(status);
    first.Update(status);
    if (!status.ok()) failed.push_back(receivers_[i]);
  }
  if (first.ok() || sends_.size() == 1) return first;
  const absl::Status outcome =
      Error(first.code(), "the broadcast failed for ", failed.size(), " of ", sends_.size(),
            " receivers (", ListNames(failed), ")",
            failed.size() < sends_.size() ? ", and the others hold it: " : ": ", first.message());
  return may_have_arrived ? AsMayHaveArrived(outcome) : outcome;
}

}  // namespace tensorferry
