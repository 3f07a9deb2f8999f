#include "api/session_impl.h"
#include "base/text.h"

namespace tensorferry {

struct MemberWatch::Impl {
  std::shared_ptr<WorkerRuntime> runtime;
  uint64_t handle;
  std::string session;
  std::shared_ptr<ChangeQueue> queue = std::make_shared<ChangeQueue>();
  absl::Status refusal = absl::OkStatus();
};

MemberWatch Session::Watch() const {
  auto watch =
      std::make_shared<MemberWatch::Impl>(MemberWatch::Impl{impl_->runtime, impl_->handle, name()});
  watch->refusal = impl_->With([&](WorkerSession& session) {
    std::erase_if(session.watchers, [](const auto& watcher) { return watcher.expired(); });
    session.watchers.push_back(watch->queue);
    return absl::OkStatus();
  });
  return MemberWatch(std::move(watch));
}

absl::StatusOr<MemberChange> MemberWatch::Next(const CallOptions& options) {
  absl::StatusOr<MemberChange> change =
      impl_->refusal.ok() ? impl_->runtime->NextChange(impl_->handle, *impl_->queue, options)
                          : impl_->refusal;
  if (change.ok()) return change;
  return WithContext("watching the session " + Quoted(impl_->session), change.status());
}

}  // namespace tensorferry
