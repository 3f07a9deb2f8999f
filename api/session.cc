#include "tensorferry/session.h"

#include "api/session_impl.h"
#include "runtime/rendezvous/path_operation.h"
#include "runtime/rendezvous/receive_operation.h"
#include "runtime/rendezvous/send_operation.h"

namespace tensorferry {
namespace {

absl::Status AsError(const absl::Status& status) {
  return status.ok() ? absl::AbortedError("aborted") : WithoutStillPending(status);
}

}  // namespace

template <typename... Tensors>
Future<void> Session::Impl::Send(std::string_view key, const SendOptions& options,
                                 const Tensors&... tensors) const {
  auto send =
      MakeRecycled<SendOperation>(ref.engine(), Key{std::string(key), options.step}, options.meta);
  const absl::Status status = Prepare(*send, options, tensors...);
  Start(*send, status, options.to, options.timeout,
        [&](Rendezvous& rendezvous, absl::Duration timeout)
            REQUIRES_ENGINE { return rendezvous.Send(*send, options.to, timeout); });
  return Future<void>(std::move(send));
}

template <typename... Tensors>
Future<Message> Session::Impl::Recv(std::string_view key, const RecvOptions& options,
                                    const Tensors&... out) const {
  auto receive = MakeRecycled<ReceiveOperation>(ref.engine(), Key{std::string(key), options.step},
                                                ref.runtime->allocation_limit());
  const absl::Status status = [&]() -> absl::Status {
    FERRY_RETURN_IF_ERROR(ref.CheckProcess());
    if constexpr (sizeof...(out) > 0) {
      Locator locator(ref.runtime->devices());
      FERRY_RETURN_IF_ERROR(receive->SetDestination(out..., locator));
      if (locator.has_events(options.stream)) {
        FERRY_ASSIGN_OR_RETURN(GpuEvents earlier_work, locator.RecordEvents(options.stream));
        receive->WaitFor(std::move(earlier_work));
      }
    }
    return receive->key().CheckLimits();
  }();
  Start(*receive, status, options.source, options.timeout,
        [&](Rendezvous& rendezvous, absl::Duration timeout)
            REQUIRES_ENGINE { return rendezvous.Receive(*receive, options, timeout); });
  const Message* message = &receive->message();
  return Future<Message>(std::move(receive), message);
}

Session::Session(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

const std::string& Session::name() const { return impl_->name; }

const std::string& Session::worker_name() const { return impl_->worker_name; }

Future<void> Session::Send(std::string_view name, const TensorView& tensor,
                           const SendOptions& options) {
  return impl_->Send(name, options, tensor);
}

Future<void> Session::Send(std::string_view name, const TensorGroup& group,
                           const SendOptions& options) {
  return impl_->Send(name, options, group);
}

Future<void> Session::End(std::string_view name, const SendOptions& options) {
  return impl_->Send(name, options);
}

Future<Message> Session::Recv(std::string_view name, const RecvOptions& options) {
  return impl_->Recv(name, options);
}

Future<Message> Session::Recv(std::string_view name, const TensorView& out,
                              const RecvOptions& options) {
  return impl_->Recv(name, options, out);
}

Future<Message> Session::Recv(std::string_view name, const TensorGroup& out,
                              const RecvOptions& options) {
  return impl_->Recv(name, options, out);
}

absl::Status Session::Unreceive(const Future<Message>& receive) {
  auto* operation = dynamic_cast<ReceiveOperation*>(receive.state_.get());
  if (operation == nullptr) return Invalid("that future is not a receive's");
  bool has_taken = false;
  bool is_relaying = false;
  FERRY_RETURN_IF_ERROR(impl_->With([&](const WorkerSession& session) REQUIRES_ENGINE {
    has_taken = operation->has_source();
    is_relaying = operation->is_relaying();
    if (operation->done() && !has_taken) return absl::OkStatus();
    if (!operation->IsOf(*session.rendezvous)) return Invalid("that receive is another session's");
    session.rendezvous->matches().Withdraw(*operation, absl::CancelledError("cancelled"));
    return absl::OkStatus();
  }));
  if (!has_taken) return absl::OkStatus();
  // The wait is short: only a GPU's last copies can still be under way. A relay has none.
  if (!is_relaying) operation->Wait(absl::InfiniteDuration()).IgnoreError();
  FERRY_ASSIGN_OR_RETURN(ByteBuffer bytes, operation->CopyBytes());
  return impl_->With([&](const WorkerSession& session) REQUIRES_ENGINE {
    return session.rendezvous->PutBack(*operation, std::move(bytes));
  });
}

std::vector<std::string> Session::Members(std::string_view job) const {
  std::vector<std::string> names;
  std::ignore = impl_->With([&](const WorkerSession& session)
                                REQUIRES_ENGINE { names = session.membership.Names(job); });
  return names;
}

struct MemberWatch::Impl {
  SessionRef ref;
  std::string session;
  std::shared_ptr<ChangeQueue> queue = std::make_shared<ChangeQueue>();
  absl::Status refusal = absl::OkStatus();  // Why the watch could not begin.
};

MemberWatch Session::Watch() const {
  auto watch = std::make_shared<MemberWatch::Impl>(MemberWatch::Impl{impl_->ref, name()});
  watch->refusal = impl_->With([&](WorkerSession& session) REQUIRES_ENGINE {
    std::erase_if(session.watchers, [](const auto& watcher) { return watcher.expired(); });
    session.watchers.push_back(watch->queue);
  });
  return MemberWatch(std::move(watch));
}

absl::StatusOr<MemberChange> MemberWatch::Next(const CallOptions& options) {
  absl::StatusOr<MemberChange> change =
      impl_->refusal.ok()
          ? impl_->ref.client().NextChange(impl_->ref.handle, *impl_->queue, options)
          : impl_->refusal;
  if (change.ok()) return change;
  return WithContext("watching the session " + Quoted(impl_->session), change.status());
}

absl::Status Session::Barrier(std::string_view name, const BarrierOptions& options) {
  absl::Status status = impl_->CheckOpen();
  if (status.ok())
    status = impl_->ref.client().Barrier(impl_->ref.handle, std::string(name), options);
  return impl_->InContext(status, "barrier ", Quoted(name));
}

absl::StatusOr<Path> Session::PathTo(std::string_view peer, const CallOptions& options) {
  const std::string name(peer);
  auto find = std::make_shared<PathOperation>(impl_->ref.engine());
  impl_->Start(*find, absl::OkStatus(), name, options.timeout,
               [&](Rendezvous& rendezvous, absl::Duration timeout)
                   REQUIRES_ENGINE { return rendezvous.Begin(*find, name, timeout); });
  return WaitOrCancel(Future<Path>(find, &find->path()), options.cancel);
}

void Session::AbortStep(int64_t step, const absl::Status& status) {
  std::ignore = impl_->With([&](const WorkerSession& session) REQUIRES_ENGINE {
    session.rendezvous->AbortStep(step, AsError(status));
  });
}

void Session::Abort(const absl::Status& status) {
  impl_->ref.client().Abort(impl_->ref.handle, AsError(status));
}

void Session::Leave() { impl_->Leave(); }

absl::Status Session::Close(const CallOptions& options) {
  if (impl_->closed) return absl::OkStatus();
  const absl::Status status = impl_->ref.client().Close(impl_->ref.handle, options);
  if (status.ok()) impl_->closed = true;
  return WithContext(absl::StrCat("cannot close the session ", Quoted(name())), status);
}

}  // namespace tensorferry
