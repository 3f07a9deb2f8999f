#include "dataplane/link/link_manager.h"

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "dataplane/backends/local/local_connection.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

constexpr Nanos kRedialAfter = 20ms;
constexpr Nanos kGoodbyeGrace = 1s;
constexpr Nanos kCloseGrace = 2s;
constexpr Nanos kGpuGrace = 60s;

// When both ends dial at once, the call of the lower incarnation wins and the other gets this.
absl::Status Crossed() { return absl::AlreadyExistsError("the peer's own call takes precedence"); }

}  // namespace

LinkManager::LinkManager(ProgressEngine& engine, Transports transports,
                         const LinkSettings& settings)
    : engine_(engine), transports_(std::move(transports)), settings_(settings) {}

void LinkManager::Start(PeerAddress self, SecretOf secret_of, Dialer dial, LinkObserver& observer) {
  self_ = std::move(self);
  secret_of_ = std::move(secret_of);
  dial_ = std::move(dial);
  observer_ = &observer;
  accepting_ = true;
  hello_.set_protocol_version(kProtocolVersion);
  hello_.set_name(self_.name);
  hello_.set_incarnation(self_.incarnation);
  hello_.set_address(self_.address);
  hello_.set_receive_budget(settings_.receive_budget);
  transports_.Describe(hello_);
}

LinkManager::Entry& LinkManager::FindOrAdd(const PeerAddress& peer) {
  Entry& entry = entries_[peer.incarnation];
  if (entry.link == nullptr) {
    entry.link =
        std::make_shared<Link>(engine_, static_cast<LinkObserver&>(*this), peer, settings_);
    entry.redial.emplace(engine_, [this, &entry]() REQUIRES_ENGINE { Dial(entry); });
  }
  return entry;
}

std::shared_ptr<Link> LinkManager::Connect(const PeerAddress& peer) {
  const bool is_new = !entries_.contains(peer.incarnation);
  Entry& entry = FindOrAdd(peer);
  entry.wanted = peer;
  if (is_new && peer.incarnation == self_.incarnation) {
    entry.link->Up(std::make_shared<LocalConnection>(),
                   WithGpuPath({Transport::kLocal}, "", {.same_host = true}, hello_, hello_),
                   settings_.receive_budget);
  } else if (is_new) {
    Dial(entry);
  }
  return entry.link;
}

v1::LinkSignal LinkManager::Greet(Call& call) {
  call.hello = hello_;
  transports_.Refresh(call.hello);
  v1::LinkSignal signal;
  *signal.mutable_hello() = call.hello;
  return signal;
}

void LinkManager::Dial(Entry& entry) {
  const PeerAddress& peer = entry.wanted.value();
  entry.call = std::make_shared<Call>(Call{dial_(peer.address), true, peer.incarnation});
  Listen(entry.call);
  v1::LinkSignal signal = Greet(*entry.call);
  signal.mutable_hello()->set_peer_incarnation(peer.incarnation);
  signal.mutable_hello()->set_peer_secret(peer.secret);
  entry.call->stream->Write(std::move(signal));
}

void LinkManager::Accept(std::shared_ptr<ControlStream> stream) {
  Listen(std::make_shared<Call>(Call{std::move(stream)}));
}

void LinkManager::Listen(const std::shared_ptr<Call>& call) {
  call->stream->Start(
      [this, call](const v1::LinkSignal& signal) {
        const ProgressEngine::Lock lock(engine_);
        OnSignal(call, signal);
      },
      [this, call](const absl::Status& status) {
        const ProgressEngine::Lock lock(engine_);
        engine_.Drain();
        OnCallEnded(call, status);
      });
}

LinkManager::Entry* LinkManager::EntryOf(const std::shared_ptr<Call>& call) {
  const auto found = entries_.find(call->peer);
  return found != entries_.end() && found->second.call == call ? &found->second : nullptr;
}

void LinkManager::OnSignal(const std::shared_ptr<Call>& call, const v1::LinkSignal& signal) {
  if (call->peer == 0) {
    if (absl::Status refusal = Answer(call, signal.hello()); !refusal.ok()) {
      return call->stream->Close(refusal);
    }
  }
  const Entry* entry = EntryOf(call);
  if (entry == nullptr || entry->link->failed()) return;
  if (call->negotiator != nullptr) return call->negotiator->OnSignal(signal);
  const LinkRole role = call->dialled ? LinkRole::kDialled : LinkRole::kAnswered;
  call->negotiator = std::make_shared<Negotiator>(
      LinkCall{entry->link, call->stream, role, settings_.peer_timeout, probes_}, transports_,
      std::move(call->hello));
  call->negotiator->Start(signal.hello());
}

absl::Status LinkManager::Answer(const std::shared_ptr<Call>& call, const v1::LinkHello& hello) {
  if (!accepting_) return absl::UnavailableError("it is stopping");
  FERRY_RETURN_IF_ERROR(CheckSameProtocol(hello, hello_));  // The rest may mean something else.
  if (hello.peer_incarnation() != self_.incarnation) {
    return Error(absl::StatusCode::kAborted,
                 "that incarnation is gone; its address now belongs to ", "a newer worker, ",
                 self_.name);
  }
  if (hello.incarnation() == 0 ||
      !SameSecret(hello.peer_secret(), secret_of_(hello.incarnation()))) {
    return absl::PermissionDeniedError("it refused the link's secret");
  }
  if (const auto found = entries_.find(hello.incarnation()); found != entries_.end()) {
    Entry& entry = found->second;
    if (self_.incarnation < hello.incarnation()) return Crossed();
    if (entry.link->is_up()) {  // The peer lost the link, and we have not noticed yet.
      entry.link->FailAsLost("it gave up the link");
      return Crossed();
    }
    EndCall(entry, Crossed());
  }
  call->peer = hello.incarnation();
  FindOrAdd({Printable(hello.name()), hello.incarnation(), Printable(hello.address())}).call = call;
  call->stream->Write(Greet(*call));
  return absl::OkStatus();
}

void LinkManager::OnCallEnded(const std::shared_ptr<Call>& call, const absl::Status& status) {
  Entry* entry = EntryOf(call);
  if (entry == nullptr) return;
  Link& link = *entry->link;
  if (link.is_up()) return link.FailAsLost("its connection closed; it died or gave up the link");
  // An answered call may have been one that the peer abandoned long ago.
  if (entry->wanted && (!call->dialled || absl::IsAlreadyExists(status))) {
    EndCall(*entry, status);
    return entry->redial->Set(Now() + kRedialAfter);
  }
  if (absl::IsFailedPrecondition(status)) return link.Fail(status);
  if (absl::IsAborted(status) || absl::IsPermissionDenied(status) ||
      absl::IsUnauthenticated(status)) {
    return link.Fail(WithContext(
        absl::StrCat("cannot link to ", link.peer().name, " at ", link.peer().address), status));
  }
  link.FailAsLost(Std(status.message()));
}

void LinkManager::EndCall(Entry& entry, const absl::Status& reason) {
  entry.redial->Cancel();
  const std::shared_ptr<Call> call = std::exchange(entry.call, nullptr);
  if (call == nullptr) return;
  if (const auto negotiator = std::exchange(call->negotiator, nullptr)) negotiator->Abandon();
  call->stream->Close(reason);
}

void LinkManager::OnLinkUp(Link& link) {
  Log(LogLevel::kInfo, self_.name, " is linked to ", link.peer().name, " over ",
      Absl(NameOf(link.transport())), " ", link.DescribePath().fallback_reason);
  observer_->OnLinkUp(link);
}

void LinkManager::OnLinkFailed(Link& link, const absl::Status& status) {
  Log(LogLevel::kInfo, self_.name, " closed a link: ", status.message());
  EndCall(entries_.at(link.peer().incarnation), status);
  entries_.erase(link.peer().incarnation);
  observer_->OnLinkFailed(link, status);
}

void LinkManager::OnChannelOpened(std::shared_ptr<ReceiveChannel> channel) {
  observer_->OnChannelOpened(std::move(channel));
}

bool LinkManager::IsWaitingFor(const Link& link) const { return observer_->IsWaitingFor(link); }

std::vector<v1::LinkReport> LinkManager::Report() const {
  std::vector<v1::LinkReport> reports;
  for (const auto& [incarnation, entry] : entries_) {
    if (!entry.link->is_up()) continue;
    v1::LinkReport& report = reports.emplace_back();
    report.set_peer(entry.link->peer().name);
    const Path path = entry.link->DescribePath();
    report.set_transport(static_cast<v1::Transport>(path.transport));
    report.set_interface(path.interface);
    report.set_fallback_reason(path.fallback_reason);
    report.set_gpu(static_cast<v1::GpuPath>(path.gpu));
    report.set_gpu_fallback_reason(path.gpu_fallback_reason);
    report.set_encrypted(path.encrypted);
  }
  return reports;
}

uint64_t LinkManager::CountHeldBytes() const {
  uint64_t bytes = 0;
  for (const auto& [incarnation, entry] : entries_) bytes += entry.link->CountHeldBytes();
  return bytes;
}

void LinkManager::Unmap(const std::vector<MutableBytes>& extents, const UnmapHold& hold) {
  for (const auto& [incarnation, entry] : entries_) entry.link->ipc_exporter().Unmap(extents, hold);
}

void LinkManager::FailLinks(bool only_unconnected) {
  const ProgressEngine::Lock lock(engine_);
  accepting_ = false;
  if (!only_unconnected) transports_.BeginStopping();
  for (auto& [incarnation, entry] : entries_) {
    if (only_unconnected && entry.link->is_up()) {
      entry.link->SayGoodbye();
    } else {
      entry.link->Fail(absl::UnavailableError("it is stopping"));
    }
  }
}

bool LinkManager::Await(Nanos timeout, const std::function<bool()>& condition) {
  const WaitLimit wait_limit{Now() + timeout};
  do {
    const ProgressEngine::Lock lock(engine_);
    engine_.Drain();
    if (condition()) return true;
  } while (wait_limit.Pause(200us));
  return false;
}

void LinkManager::Shutdown() {
  FailLinks(/*only_unconnected=*/true);
  Await(kGoodbyeGrace, [this]() REQUIRES_ENGINE { return entries_.empty(); });
  FailLinks(/*only_unconnected=*/false);
  if (!Await(kCloseGrace, [this]() REQUIRES_ENGINE { return transports_.idle(); })) {
    Log(LogLevel::kWarning, "a transport did not finish closing the links of ", self_.name);
  }
  transports_.Stop();
  if (!Await(kGpuGrace, [this]() REQUIRES_ENGINE { return !engine_.watching(); })) {
    Log(LogLevel::kWarning, "a GPU did not finish the copies of ", self_.name);
  }
}

}  // namespace tensorferry
