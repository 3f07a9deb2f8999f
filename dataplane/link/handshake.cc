#include "dataplane/link/handshake.h"

#include <algorithm>
#include <array>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

// A probe and a confirmation, each way.
constexpr int kPacketsPerProbe = 2;
// Too large to travel inline, so it tries the buffers that tensors will use.
constexpr std::array<std::byte, 2048> kProbe{};

}  // namespace

Handshake::Handshake(const Transports& transports, std::shared_ptr<Link> link,
                     std::shared_ptr<ControlStream> stream, LinkRole role, Nanos peer_timeout)
    : transports_(transports),
      link_(std::move(link)),
      stream_(std::move(stream)),
      role_(role),
      peer_timeout_(peer_timeout),
      timer_(link_->engine(), [this]() REQUIRES_ENGINE {
        OnConnectionFailed(absl::DeadlineExceededError("no probe came through"));
      }) {}

void Handshake::Start(const v1::LinkHello& ours, const v1::LinkHello& theirs) {
  if (absl::Status status = CheckSameProtocol(ours, theirs); !status.ok())
    return link_->Fail(status);
  ours_ = ours;
  theirs_ = theirs;
  candidates_ = RankBackends(transports_, ours, theirs);
  ProbeNext();
}

void Handshake::ProbeNext() {
  const auto viable = [](const Candidate& candidate) { return candidate.ruled_out.empty(); };
  while (index_ < candidates_.size() && !viable(candidates_[index_])) ++index_;
  if (index_ == candidates_.size()) {
    // A failed probe may pass next time; settings that disagree will not.
    const auto code =
        probe_failed_ ? absl::StatusCode::kUnavailable : absl::StatusCode::kFailedPrecondition;
    return link_->Fail(Error(code, "no transport connects ", ours_.name(), " and ",
                             link_->peer().name, " (", DescribeRuledOut(), ")"));
  }
  absl::StatusOr<OpenedConnection> opened = (*current().backend)->Open(role_);
  if (!opened.ok()) return GiveUp(Std(opened.status().message()));
  probe_ = {*std::move(opened)};
  probe_.connection->set_listener(shared_from_this());

  const bool last = std::count_if(candidates_.begin(), candidates_.end(), viable) == 1;
  link_->NoteHeardFromPeer();
  timer_.Set(Now() + (last ? peer_timeout_ * 9 / 10 : peer_timeout_ / 2));

  v1::LinkSignal signal;
  v1::ProbeStart& start = *signal.mutable_start();
  start.set_backend(std::string(current().name));
  start.set_address(probe_.connection->address());
  start.set_address_checksum(Fnv1aHash(start.address()));
  stream_->Write(std::move(signal));
}

void Handshake::OnSignal(const v1::LinkSignal& signal) {
  if (index_ >= candidates_.size()) return;
  if (signal.has_start() && signal.start().backend() == current().name) OnPeerReady(signal.start());
  if (!signal.has_failure() || signal.failure().backend() != current().name) return;
  if (probe_.connection == nullptr) return link_->FailAsLost(signal.failure().reason());
  RuleOut(signal.failure().reason());
}

void Handshake::OnPeerReady(const v1::ProbeStart& start) {
  if (probe_.connection == nullptr || probe_.connected) return;
  // A transport may trust an address blindly, and read past the end of a damaged one.
  if (Fnv1aHash(start.address()) != start.address_checksum())
    return GiveUp("the peer's address is damaged");
  const absl::Status status = probe_.connection->Connect(start.address());
  if (!status.ok()) return GiveUp(Std(status.message()));
  probe_.connected = true;
  Advance();
}

void Handshake::Advance() {
  const int due = probe_.received > 0 ? kPacketsPerProbe : 1;
  while (probe_.connected && probe_.sent < due && !probe_.connection->busy()) {
    ++probe_.sent;
    probe_.connection->SendPacket(kProbe);
  }
  link_->engine().KeepAwake();
  if (probe_.sent == kPacketsPerProbe && probe_.received == kPacketsPerProbe) Succeed();
}

void Handshake::OnPacket(Bytes /*packet*/) {
  ++probe_.received;
  // The peer's next packet may be data, and may come before deferred work runs.
  if (probe_.sent == kPacketsPerProbe && probe_.received == kPacketsPerProbe) return Succeed();
  OnSendDone();
}

void Handshake::OnSendDone() {
  link_->engine().Defer([self = shared_from_this()]() REQUIRES_ENGINE { self->Advance(); });
}

void Handshake::OnConnectionFailed(const absl::Status& status) {
  link_->engine().Defer([self = shared_from_this(), index = index_, status]() REQUIRES_ENGINE {
    if (self->index_ != index) return;
    if (self->probe_.connection != nullptr) return self->GiveUp(Std(status.message()));
    if (self->link_->is_up()) self->link_->OnConnectionFailed(status);
  });
}

void Handshake::GiveUp(std::string_view reason) {
  v1::LinkSignal signal;
  signal.mutable_failure()->set_backend(std::string(current().name));
  signal.mutable_failure()->set_reason(absl::StrCat("on ", ours_.name(), ", ", Printable(reason)));
  stream_->Write(signal);
  RuleOut(signal.failure().reason());
}

void Handshake::RuleOut(std::string reason) {
  probe_failed_ = true;
  Abandon();
  candidates_[index_].ruled_out = reason.empty() ? "it failed" : std::move(reason);
  ProbeNext();
}

void Handshake::Abandon() {
  timer_.Cancel();
  if (const auto connection = std::exchange(probe_, {}).connection) connection->Close([] {});
}

void Handshake::Succeed() {
  if (link_->failed()) return;
  timer_.Cancel();
  const Transport transport = current().kind;
  Path path{transport, probe_.interface, DescribeRuledOut()};
  AppendRemark(path.fallback_reason, probe_.remark);
  if (probe_failed_) {
    Log(LogLevel::kWarning, "the link to ", link_->peer().name, " fell back to ",
        Absl(NameOf(transport)), " (", path.fallback_reason, ")");
  }
  path = WithGpuPath(std::move(path), current().name, (*current().backend)->capabilities(), ours_,
                     theirs_);
  link_->Up(std::exchange(probe_, {}).connection, std::move(path), theirs_.receive_budget());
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
