#include "control/master/shutdown_coordinator.h"

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {

absl::Status CheckMayShutDown(const RpcContext& rpc) {
  if (rpc.authorised) return absl::OkStatus();
  return absl::PermissionDeniedError(
      "without a token or mutual TLS, only a caller on the master's loopback may shut things down");
}

void ShutdownCoordinator::AwaitLameDucks(const RpcContext& rpc,
                                         const Reply<v1::AwaitLameDucksResponse>& reply) {
  // This limit drops callers that have gone. The others ask again.
  constexpr Nanos kMaxLameDuckWait = std::chrono::seconds(30);
  waiters_.push_back({std::min(rpc.deadline, rpc.now + kMaxLameDuckWait), reply});
}

void ShutdownCoordinator::Tick(Instant now) {
  if (waiters_.empty()) return;
  v1::AwaitLameDucksResponse response;
  for (const WorkerRegistry::Entry* entry : registry_.List()) {
    if (entry->lame_duck && !entry->dismissed) *response.add_workers() = entry->worker;
  }
  waiters_.remove_if([&](const Waiter& waiter) {
    if (response.workers().empty() && now < waiter.deadline) return false;
    waiter.reply(response);
    return true;
  });
}

void ShutdownCoordinator::ShutdownWorkers(const v1::ShutdownWorkersRequest& request,
                                          const RpcContext& rpc,
                                          const Reply<v1::ShutdownWorkersResponse>& reply) {
  std::vector<uint64_t> incarnations(request.incarnations().begin(), request.incarnations().end());
  for (const std::string& text : request.names()) {
    const absl::StatusOr<WorkerName> name = WorkerName::Parse(text);
    if (!name.ok()) return reply(name.status());
    const WorkerRegistry::Entry* entry = registry_.Find(*name);
    if (entry == nullptr) {
      return reply(Error(absl::StatusCode::kNotFound, "there is no worker ", name->ToString()));
    }
    incarnations.push_back(entry->worker.incarnation());
  }
  for (uint64_t incarnation : incarnations) {
    const WorkerRegistry::Entry* entry = registry_.Find(incarnation);
    if (entry == nullptr || entry->lame_duck) continue;  // Anyone may stop a lame duck.
    if (absl::Status status = CheckMayShutDown(rpc); !status.ok()) return reply(status);
  }
  for (uint64_t incarnation : incarnations) registry_.Dismiss(incarnation);
  registry_.notifier().AwaitConfirmation(
      incarnations, "a shutdown", rpc, [reply](const auto& silent) {
        if (silent.empty()) return reply(v1::ShutdownWorkersResponse());
        reply(Error(absl::StatusCode::kDeadlineExceeded, "the shutdown got no answer from ",
                    ListNames(silent)));
      });
}

}  // namespace tensorferry
