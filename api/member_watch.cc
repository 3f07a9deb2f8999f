#include "api/session_impl.h"

namespace tensorferry {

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

}  // namespace tensorferry
