#include "dataplane/link/handshake.h"

#include <algorithm>
#include <array>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "dataplane/transport/peer_timeout.h"

namespace tensorferry {
namespace {

// A probe and a confirmation, each way.
constexpr int kPacketsPerProbe = 2;
// Too large to travel inline, so it tries the buffers that tensors will use.
constexpr std::array<std::byte, 2048> kProbe{};

bool IsViable(const Candidate& candidate) { return candidate.ruled_out.empty(); }

}  // namespace

Handshake::Handshake(LinkCall call, Delegate& delegate, v1::LinkHello ours, v1::LinkHello theirs,
                     std::vector<Candidate> candidates, bool is_retry)
    : call_(std::move(call)),
      delegate_(&delegate),
      ours_(std::move(ours)),
      theirs_(std::move(theirs)),
      candidates_(std::move(candidates)),
      is_retry_(is_retry),
      timer_(call_.link->engine(), [this]() REQUIRES_ENGINE { OnTick(); }) {}

Nanos Handshake::tick() const { return call_.peer_timeout / kTicksPerTimeout; }

void Handshake::ProbeNext() {
  while (index_ < candidates_.size() && !IsViable(candidates_[index_])) ++index_;
  if (index_ == candidates_.size()) {
    // A failed probe may pass next time; settings that disagree will not.
    const auto code = std::ranges::any_of(candidates_, &Candidate::may_pass)
                          ? absl::StatusCode::kUnavailable
                          : absl::StatusCode::kFailedPrecondition;
    return delegate_->OnHandshakeOver(Error(code, "no transport connects ", ours_.name(), " and ",
                                            call_.link->peer().name, " (", DescribeRuledOut(),
                                            ")"));
  }
  const Candidate& candidate = candidates_[index_];
  absl::StatusOr<OpenedConnection> opened = (*current().backend)
                                                ->Open({call_.role,
                                                        {ours_.name(), candidate.ours},
                                                        {call_.link->peer().name, candidate.theirs},
                                                        call_.peer_timeout,
                                                        is_retry_});
  if (!opened.ok()) return GiveUp(Std(opened.status().message()));
  probe_ = {*std::move(opened)};
  probe_.connection->set_listener(shared_from_this());
  call_.link->NoteHeardFromPeer();
  timer_.Set(Now() + tick());

  v1::LinkSignal signal;
  v1::ProbeStart& start = *signal.mutable_start();
  start.set_backend(std::string(current().name));
  start.set_is_retry(is_retry_);
  start.set_address(probe_.connection->address());
  start.set_address_checksum(Fnv1aHash(start.address()));
  call_.stream->Write(std::move(signal));
}

void Handshake::OnTick() {
  timer_.Set(Now() + tick());
  if (probe_.ticket && (!probe_.connected || call_.queue.WasBusyWithin(tick()))) {
    probe_.silent_ticks = 0;
    call_.link->NoteHeardFromPeer();
    v1::LinkSignal signal;
    signal.set_busy(true);
    return call_.stream->Write(std::move(signal));
  }
  const bool last = !probe_.has_alternative && std::ranges::count_if(candidates_, IsViable) == 1;
  if (++probe_.silent_ticks == (last ? kTicksPerTimeout - 1 : kTicksPerTimeout / 2))
    OnConnectionFailed(absl::DeadlineExceededError("no probe came through"));
}

void Handshake::OnSignal(const v1::LinkSignal& signal) {
  if (index_ >= candidates_.size()) return;
  if (signal.has_busy()) probe_.silent_ticks = 0;
  if (signal.has_start() && IsCurrent(signal.start())) OnPeerReady(signal.start());
  if (!signal.has_failure() || !IsCurrent(signal.failure())) return;
  const std::string reason = Printable(signal.failure().reason());
  if (probe_.connection == nullptr) return delegate_->OnOutcomeVoid(absl::UnavailableError(reason));
  RuleOut(reason);
}

void Handshake::OnPeerReady(const v1::ProbeStart& start) {
  if (probe_.connection == nullptr || std::exchange(probe_.has_peer, true)) return;
  // A transport may trust an address blindly, and read past the end of a damaged one.
  if (Fnv1aHash(start.address()) != start.address_checksum())
    return GiveUp("the peer's address is damaged");
  if (!(*current().backend)->capabilities().reconnects) return Connect(start.address());
  probe_.ticket =
      call_.queue.Enter(tick(), std::bind_front(&Handshake::Connect, this, start.address()));
}

void Handshake::Connect(const std::string& address) {
  const absl::Status status = probe_.connection->Connect(address);
  if (!status.ok()) return OnConnectionFailed(status);
  probe_.connected = true;
  OnSendDone();
}

void Handshake::Advance() {
  const int due = probe_.received > 0 ? kPacketsPerProbe : 1;
  while (probe_.connected && probe_.sent < due && !probe_.connection->busy()) {
    ++probe_.sent;
    probe_.connection->SendPacket(kProbe);
  }
  call_.link->engine().KeepAwake();
  if (probe_.sent == kPacketsPerProbe && probe_.received == kPacketsPerProbe) Succeed();
}

void Handshake::OnPacket(Bytes /*packet*/) {
  ++probe_.received;
  // The peer's next packet may be data, and may come before deferred work runs.
  if (probe_.sent == kPacketsPerProbe && probe_.received == kPacketsPerProbe) return Succeed();
  OnSendDone();
}

void Handshake::OnSendDone() {
  call_.link->engine().Defer([self = shared_from_this()]() REQUIRES_ENGINE { self->Advance(); });
}

void Handshake::OnConnectionFailed(const absl::Status& status) {
  call_.link->engine().Defer(
      [self = shared_from_this(), probe = std::pair(index_, is_retry_), status]() REQUIRES_ENGINE {
        if (std::pair(self->index_, self->is_retry_) != probe || self->delegate_ == nullptr) return;
        if (self->probe_.connection != nullptr) return self->GiveUp(Std(status.message()));
        self->delegate_->OnOutcomeVoid(status);
      });
}

void Handshake::GiveUp(std::string_view reason) {
  v1::LinkSignal signal;
  signal.mutable_failure()->set_backend(std::string(current().name));
  signal.mutable_failure()->set_is_retry(is_retry_);
  signal.mutable_failure()->set_reason(absl::StrCat("on ", ours_.name(), ", ", Printable(reason)));
  call_.stream->Write(signal);
  RuleOut(signal.failure().reason());
}

void Handshake::RuleOut(std::string reason) {
  const bool retries = probe_.has_alternative && !std::exchange(is_retry_, true);
  EndProbe();
  if (retries) return ProbeNext();
  probe_failed_ = true;
  candidates_[index_].ruled_out = reason.empty() ? "it failed" : std::move(reason);
  candidates_[index_].may_pass = true;
  ProbeNext();
}

void Handshake::EndProbe() {
  timer_.Cancel();
  if (const auto connection = std::exchange(probe_, {}).connection) connection->Close([] {});
}

void Handshake::Abandon() {
  delegate_ = nullptr;
  EndProbe();
}

void Handshake::Succeed() {
  if (call_.link->failed()) return;
  timer_.Cancel();
  if (probe_.ticket) call_.queue.NoteSuccess();
  const Transport transport = current().kind;
  const TransportBackend& backend = **current().backend;
  Path path{transport, probe_.interface, DescribeRuledOut()};
  AppendRemark(path.fallback_reason, probe_.remark);
  if (probe_failed_) {
    Log(LogLevel::kWarning, "the link to ", call_.link->peer().name, " fell back to ",
        Absl(NameOf(transport)), " (", path.fallback_reason, ")");
  }
  const bool fell_back =
      std::ranges::any_of(std::span(candidates_).first(index_), [](const Candidate& candidate) {
        return candidate.may_pass && (*candidate.entry->backend)->capabilities().reconnects;
      });
  delegate_->OnHandshakeOver(
      Outcome{std::exchange(probe_, {}).connection,
              WithGpuPath(std::move(path), current().name, backend.capabilities(), ours_, theirs_),
              &backend, fell_back});
}

std::string Handshake::DescribeRuledOut() const {
  std::string text;
  for (size_t i = 0; i < index_; ++i) {
    const Transport kind = candidates_[i].entry->kind;
    absl::StrAppend(&text, text.empty() ? "" : "; ", Absl(NameOf(kind)), ": ",
                    candidates_[i].ruled_out);
  }
  return text;
}

}  // namespace tensorferry
