#include "runtime/broadcast/relay.h"

#include <algorithm>

#include "base/log.h"
#include "runtime/broadcast/relay_chain.h"
#include "runtime/rendezvous/rendezvous.h"
#include "runtime/rendezvous/send_operation.h"

namespace tensorferry {
namespace {

constexpr size_t kPiecesInFlight = 4;
// How long a relay that has the whole message goes on serving: an eighth of its own time, within
// these bounds. A slower reader then gets the rest from the root.
constexpr Nanos kShortestServing = std::chrono::milliseconds(250);
constexpr Nanos kLongestServing = std::chrono::seconds(2);

}  // namespace

Relay::Relay(std::shared_ptr<ProgressEngine> engine, std::shared_ptr<SessionPort> port,
             std::string root, IncomingMessage& message, const Payload& destination)
    : engine_(std::move(engine)),
      port_(std::move(port)),
      root_(std::move(root)),
      relay_id_(message.envelope.relay_id),
      key_(DescribeKey(message.envelope.key)),
      message_(&message),
      destination_(destination),
      timer_(*engine_, [this]() REQUIRES_ENGINE { OnTimer(); }),
      checksum_(*engine_, destination_, [this]() REQUIRES_ENGINE { FinishIfChecked(); }) {}

// Begin and Release come inside a channel's callbacks, so they defer their calls.
void Relay::Begin() {
  engine_->Defer([self = shared_from_this()]() REQUIRES_ENGINE {
    if (self->is_reading()) self->AskRoot(v1::FindRelay::FIRST);
  });
}

void Relay::Release(std::function<void()> done) {
  message_ = nullptr;
  on_released_ = std::move(done);
  engine_->Defer([self = shared_from_this()]() REQUIRES_ENGINE {
    if (self->state_ == State::kReading) self->Close();
    self->EndIfFree();
  });
}

// Reading.

// The calls need no deadline: the receive has one, and releases the relay.
void Relay::Call(const std::shared_ptr<PeerCall>& call, const std::string& peer,
                 Continuation then) {
  ++calls_;
  port_->Continue(*call, peer, absl::InfiniteDuration());
  call->Then([self = shared_from_this(), call, then = std::move(then)]() REQUIRES_ENGINE {
    --self->calls_;
    then(*self, *call);
    self->EndIfFree();
  });
}

void Relay::AskRoot(v1::FindRelay::Reason reason) {
  v1::PeerRequest request;
  request.mutable_find_relay()->set_relay_id(relay_id_);
  request.mutable_find_relay()->set_reason(reason);
  request.mutable_find_relay()->set_wants_checksum(needs_check_);
  const auto earlier = std::exchange(
      question_, std::make_shared<PeerCall>(engine_, request.SerializeAsString(),
                                            absl::StrCat("ask where to read ", key_, " of")));
  if (earlier != nullptr) earlier->Abandon();
  question_->set_urgent();
  Call(question_, root_, &Relay::OnRootAnswered);
}

void Relay::OnRootAnswered(const PeerCall& call) {
  if (&call != question_.get()) return;
  question_ = nullptr;
  v1::RelaySource answer;
  if (!is_reading()) return;
  if (!call.status().ok() || !answer.ParseFromString(call.answer())) return Close();
  if (available_ == destination_.size()) {
    last_answer_ = std::move(answer);
    return FinishIfChecked();
  }
  if (answer.piece_size() == 0) return Close();

  if (source_.relay_id() != answer.relay_id()) AbandonReads();
  source_ = std::move(answer);
  if (source_.member().empty()) {
    timer_.Cancel();
  } else {
    timer_.Set(Now() + patience());
  }
  source_failed_ = false;
  ReadMore();
}

// Abandoned reads must end first, since they may still write the same bytes.
void Relay::ReadMore() {
  if (!is_reading() || source_failed_ || abandoned_ > 0) return;
  uint64_t offset = reads_.empty() ? available_ : reads_.back().end;
  while (is_reading() && reads_.size() < kPiecesInFlight && offset < destination_.size()) {
    const uint64_t length = std::min(source_.piece_size(), destination_.size() - offset);
    v1::PeerRequest request;
    v1::ReadRelay& read = *request.mutable_read_relay();
    read.set_relay_id(source_.relay_id());
    read.set_offset(offset);
    read.set_length(length);
    const auto call = std::make_shared<PeerCall>(engine_, request.SerializeAsString(),
                                                 absl::StrCat("read a piece of ", key_, " from"));
    call->SetAnswerDestination(destination_.Range({offset, length}));
    call->set_counted_elsewhere();
    offset += length;
    reads_.push_back({call, offset});
    started_ = true;
    Call(call, source_.member().empty() ? root_ : source_.member(), &Relay::OnPiece);
  }
}

void Relay::OnPiece(const PeerCall& call) {
  const auto read =
      std::ranges::find(reads_, &call, [](const Read& each) { return each.call.get(); });
  if (read == reads_.end()) {
    --abandoned_;
    return ReadMore();
  }
  read->ended = true;
  Rendezvous* rendezvous = port_->rendezvous();
  if (!is_reading() || rendezvous == nullptr) return;
  if (!call.status().ok()) {
    if (source_.member().empty()) return Close();
    source_failed_ = true;
    timer_.Cancel();
    AbandonReads();
    return AskRoot(v1::FindRelay::SOURCE_FAILED);
  }

  rendezvous->relays().NotePieceFrom(source_.member());
  for (; !reads_.empty() && reads_.front().ended; reads_.pop_front())
    available_ = reads_.front().end;
  needs_check_ |= !source_.member().empty();
  if (needs_check_) checksum_.ExtendTo(available_);
  pieces_.SetAvailable(available_);
  if (!is_reading()) return;  // Answering found that a link had failed.
  if (available_ < destination_.size()) return ReadMore();
  timer_.Cancel();
  AskRoot(v1::FindRelay::WHOLE);
}

void Relay::FinishIfChecked() {
  const std::shared_ptr<Relay> self = shared_from_this();
  const auto& checksum = checksum_.result();
  if (!is_reading() || !last_answer_ || (needs_check_ && !checksum)) return;
  if (checksum && (!checksum->ok() || **checksum != last_answer_->checksum())) {
    Log(LogLevel::kWarning, "the broadcast ", key_, " is read again from ", root_,
        ", because a receiver's buffer was written while its receive was under way");
    return Close();
  }
  state_ = State::kServing;
  timer_.Set(Now() + std::clamp<Nanos>((Now() - begun_at_) / 8, kShortestServing, kLongestServing));
  message_->OnRelayed();
  CloseIfUnread();
}

void Relay::AbandonReads() {
  for (const Read& read : std::exchange(reads_, {})) {
    if (read.ended) continue;
    ++abandoned_;
    read.call->Abandon();
  }
}

// Those further down the chain wait longer, so that the root hears first from the one next to the
// fault.
Nanos Relay::patience() const {
  return kRelayStall + std::chrono::milliseconds(50) * std::min(source_.depth(), 40U);
}

void Relay::OnTimer() {
  const std::shared_ptr<Relay> self = shared_from_this();
  Rendezvous* rendezvous = port_->rendezvous();
  if (!is_reading() || rendezvous == nullptr) return Close();
  // Pieces of other broadcasts count too, since ours may be queued behind them.
  const Instant due = rendezvous->relays().LastPieceFrom(source_.member()) + patience();
  due > Now() ? timer_.Set(due) : AskRoot(v1::FindRelay::SOURCE_STALLED);
}

// Serving.

void Relay::OnRead(ServedCall& call) {
  if (!is_reading() && state_ != State::kServing) return call.Fail(NotRelaying());
  const v1::ReadRelay& read = call.request().read_relay();
  ++open_reads_;
  call.OnEnd([self = shared_from_this(), reader = call.caller_id(),
              is_last = read.offset() + read.length() ==
                        destination_.size()](const absl::Status& status) REQUIRES_ENGINE {
    --self->open_reads_;
    if (is_last || !status.ok()) self->finished_readers_.insert(reader);
    self->CloseIfUnread();
  });
  pieces_.Serve(call);
}

void Relay::OnReaderLost(uint64_t member_id) {
  finished_readers_.insert(member_id);
  engine_->Defer([self = shared_from_this()]() REQUIRES_ENGINE { self->CloseIfUnread(); });
}

// The root says who reads from here, since a reader may not have sent its first request yet.
void Relay::CloseIfUnread() {
  if (state_ != State::kServing || !last_answer_ || open_reads_ > 0) return;
  const auto has_finished = [&](uint64_t reader) { return finished_readers_.contains(reader); };
  if (std::ranges::all_of(last_answer_->readers(), has_finished)) Close();
}

// Ending.

void Relay::Close() {
  if (state_ >= State::kClosing) return;
  state_ = State::kClosing;
  timer_.Cancel();
  if (Rendezvous* rendezvous = port_->rendezvous()) rendezvous->relays().Remove(*this);
  if (question_ != nullptr) std::exchange(question_, nullptr)->Abandon();
  AbandonReads();
  checksum_.Stop([self = shared_from_this()]() REQUIRES_ENGINE {
    self->pieces_.Close([self]() REQUIRES_ENGINE {
      self->state_ = State::kClosed;
      self->engine_->Defer([self]() REQUIRES_ENGINE { self->EndIfFree(); });
    });
  });
}

void Relay::EndIfFree() {
  if (state_ != State::kClosed || calls_ > 0) return;
  if (on_released_) std::exchange(on_released_, nullptr)();
  if (message_ != nullptr) std::exchange(message_, nullptr)->OnRelayFailed();
}

}  // namespace tensorferry
