#include "runtime/broadcast/broadcast.h"

#include "api/session_impl.h"

namespace tensorferry {

template <typename Tensors>
Future<void> Session::Impl::Broadcast(std::string_view key, const BroadcastOptions& options,
                                      const Tensors& tensors) const {
  auto broadcast = std::make_shared<Broadcasting>(ref.engine(), Key{std::string(key), options.step},
                                                  options.meta);
  absl::Status status = Prepare(broadcast->message(), options, tensors);
  if (status.ok()) {
    status = With([&](const WorkerSession& session) REQUIRES_ENGINE -> absl::Status {
      std::vector<std::string> receivers = session.membership.Names({});
      std::erase(receivers, worker_name);
      if (options.to) {
        FERRY_ASSIGN_OR_RETURN(receivers, ChooseReceivers(*options.to, receivers));
      }
      return broadcast->Begin(*session.rendezvous, std::move(receivers),
                              ref.TimeoutOf(options.timeout));
    });
  }
  if (!status.ok()) broadcast->Refuse(status, name);
  return Future<void>(std::move(broadcast));
}

Future<void> Session::Broadcast(std::string_view name, const TensorView& tensor,
                                const BroadcastOptions& options) {
  return impl_->Broadcast(name, options, tensor);
}

Future<void> Session::Broadcast(std::string_view name, const TensorGroup& group,
                                const BroadcastOptions& options) {
  return impl_->Broadcast(name, options, group);
}

}  // namespace tensorferry
