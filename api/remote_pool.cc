// The readers' and writers' side of pools: Session::Open, RemotePool and PreparedTransfer.
#include "api/session_impl.h"
#include "base/limits.h"
#include "devices/allocation_check.h"
#include "runtime/pools/pool_opening.h"
#include "runtime/rendezvous/operation_chain.h"
#include "tensorferry/pool.h"
#include "worker/registered_ranges.h"

namespace tensorferry {

struct RemotePool::Impl {
  absl::StatusOr<BlockPlan> Plan(const Blocks& blocks, const TensorGroup& local, bool write,
                                 Locator& locator) const {
    FERRY_RETURN_IF_ERROR(ref.CheckProcess());
    return pool->Plan(blocks, local, write, locator);
  }

  Future<void> Transfer(const Blocks& blocks, const TensorGroup& local, bool write,
                        const BlockOptions& options) const {
    Locator locator(ref.runtime->devices());
    absl::StatusOr<BlockPlan> plan = Plan(blocks, local, write, locator);
    return plan.ok() ? Run(*std::move(plan), locator, options) : Refuse(write, plan.status());
  }

  Future<void> Run(BlockPlan plan, const Locator& locator, const BlockOptions& options) const {
    const bool write = plan.write;
    const Ticket released = options.release ? plan.ticket : Ticket();
    absl::StatusOr<Future<void>> future = [&]() -> absl::StatusOr<Future<void>> {
      FERRY_RETURN_IF_ERROR(ref.CheckProcess());
      FERRY_RETURN_IF_ERROR(CheckSize("the notice's name", options.notice.size(), kMaxNameSize));
      FERRY_RETURN_IF_ERROR(CheckSize("the metadata", options.meta.size(), kMaxMetaSize));
      if (options.notice.empty() && !options.meta.empty()) return Invalid("meta needs a notice");
      FERRY_ASSIGN_OR_RETURN(plan.local.earlier_work, locator.RecordEvents(options.stream));
      const auto chain = std::make_shared<OperationChain>(ref.engine(), ref.port, pool->owner(),
                                                          StepsOf(std::move(plan), options));
      const ProgressEngine::Lock lock(*ref.engine());
      FERRY_ASSIGN_OR_RETURN(const WorkerSession* session, ref.Find());
      FERRY_RETURN_IF_ERROR(locator.CheckAmong(session->devices));
      if (!released.empty()) {
        auto* renewer = session->lease_renewer.get();
        chain->Then([chain, released, pool = pool, port = ref.port, renewer]() REQUIRES_ENGINE {
          if (chain->status().ok() && port->rendezvous() != nullptr) renewer->Drop(*pool, released);
        });
      }
      chain->Begin(ref.TimeoutOf(options.timeout));
      return Future<void>(chain);
    }();
    return future.ok() ? *std::move(future) : Refuse(write, future.status());
  }

  std::deque<OperationChain::Step> StepsOf(BlockPlan plan, const BlockOptions& options) const {
    const Ticket ticket = plan.ticket;
    const bool releases = !ticket.empty() && options.release;
    if (releases && options.notice.empty()) plan.AllowRelease();
    std::deque<OperationChain::Step> steps;
    if (plan.write && ticket.in_advance()) steps.push_back({pool->MakeWait(ref.engine(), ticket)});
    const std::shared_ptr<PeerCall> call = pool->MakeMove(ref.engine(), std::move(plan));
    steps.push_back({call});
    // The notice goes before the release, since the owner may leave once its lease is released.
    if (!options.notice.empty()) {
      auto notice =
          std::make_shared<SendOperation>(ref.engine(), Key{options.notice}, options.meta);
      notice->envelope.kind = Envelope::Kind::kGroup;
      steps.push_back(
          {.operation = std::move(notice), .context = "the blocks moved, but the notice failed"});
    }
    if (releases) {
      // A failed release is no error: the bytes are in place, and the lease will expire.
      steps.push_back({.operation = pool->MakeRelease(ref.engine(), ticket),
                       .may_fail = true,
                       .is_needless = [call] { return !call->answer().empty(); }});
    }
    return steps;
  }

  Future<void> Refuse(bool write, const absl::Status& status) const {
    return RefuseTo(write ? "write" : "read", status);
  }

  Future<void> RefuseTo(const char* action, const absl::Status& status) const {
    auto call = std::make_shared<PeerCall>(ref.engine(), "", pool->Describe(action));
    call->Refuse(status, pool->owner(), ref.port->session());
    return Future<void>(std::move(call));
  }

  static absl::StatusOr<PreparedTransfer> Prepare(const std::shared_ptr<Impl>& self,
                                                  const Blocks& blocks, const TensorGroup& local,
                                                  bool write);

  absl::StatusOr<Ticket> Parse(std::string_view ticket) const {
    FERRY_RETURN_IF_ERROR(ref.CheckProcess());
    return Ticket::Parse(ticket, pool->id());
  }

  SessionRef ref;
  std::shared_ptr<const OpenedPool> pool;
};

struct PreparedTransfer::Impl {
  std::shared_ptr<RemotePool::Impl> remote;
  Locator locator;
  BlockPlan plan = {};
  RegisteredRanges registered = {};
  std::vector<AllocationCheck> gpu_memory = {};
};

absl::StatusOr<PreparedTransfer> RemotePool::Impl::Prepare(const std::shared_ptr<Impl>& self,
                                                           const Blocks& blocks,
                                                           const TensorGroup& local, bool write) {
  const WorkerRuntime& runtime = *self->ref.runtime;
  const auto prepared = std::make_shared<PreparedTransfer::Impl>(
      PreparedTransfer::Impl{self, Locator(runtime.devices())});
  absl::StatusOr<BlockPlan> plan = self->Plan(blocks, local, write, prepared->locator);
  if (!plan.ok()) return self->Refuse(write, plan.status()).Wait();
  for (const auto& [extent, gpu] : std::exchange(plan->extents, {})) {
    prepared->registered.Add(runtime.transports(), extent, gpu);
    if (gpu != nullptr) prepared->gpu_memory.emplace_back(gpu, extent);
  }
  prepared->plan = *std::move(plan);
  return PreparedTransfer(prepared);
}

Future<void> PreparedTransfer::Run(const BlockOptions& options) const {
  for (const AllocationCheck& memory : impl_->gpu_memory) {
    const absl::Status status = impl_->remote->ref.forked() ? absl::OkStatus() : memory.Check("");
    if (!status.ok()) return impl_->remote->Refuse(impl_->plan.write, status);
  }
  return impl_->remote->Run(impl_->plan, impl_->locator, options);
}

absl::StatusOr<RemotePool> Session::Open(std::string_view name, std::string_view owner,
                                         const CallOptions& options) {
  return WaitOrCancel(OpenAsync(name, owner, options.timeout), options.cancel);
}

Future<RemotePool> Session::OpenAsync(std::string_view name, std::string_view owner,
                                      std::optional<absl::Duration> timeout) {
  const SessionRef& ref = impl_->ref;
  const auto opening =
      std::make_shared<PoolOpening>(ref.engine(), std::string(name), std::string(owner));
  // Only the future owns the result: it holds the worker, which must not end under the engine lock.
  const auto held = std::make_shared<std::pair<std::shared_ptr<PoolOpening>, RemotePool>>(
      opening,
      RemotePool(std::make_shared<RemotePool::Impl>(RemotePool::Impl{ref, opening->pool()})));
  absl::Status status = CheckSize("the name", name.size(), kMaxNameSize);
  if (status.ok()) {
    status = impl_->With(
        [&](WorkerSession&) REQUIRES_ENGINE { opening->Begin(*ref.port, ref.TimeoutOf(timeout)); });
  }
  if (!status.ok()) opening->Refuse(status, this->name());
  return Future<RemotePool>(std::shared_ptr<PoolOpening>(held, opening.get()), &held->second);
}

const std::vector<RemotePool::Layer>& RemotePool::layers() const { return impl_->pool->layers(); }

int RemotePool::block_dim() const { return impl_->pool->block_dim(); }

Future<void> RemotePool::Read(const Blocks& blocks, const TensorGroup& out,
                              const BlockOptions& options) const {
  return impl_->Transfer(blocks, out, /*write=*/false, options);
}

Future<void> RemotePool::Write(const Blocks& blocks, const TensorGroup& in,
                               const BlockOptions& options) const {
  return impl_->Transfer(blocks, in, /*write=*/true, options);
}

absl::StatusOr<PreparedTransfer> RemotePool::PrepareRead(const Blocks& blocks,
                                                         const TensorGroup& out) const {
  return Impl::Prepare(impl_, blocks, out, /*write=*/false);
}

absl::StatusOr<PreparedTransfer> RemotePool::PrepareWrite(const Blocks& blocks,
                                                          const TensorGroup& in) const {
  return Impl::Prepare(impl_, blocks, in, /*write=*/true);
}

absl::Status RemotePool::Claim(std::string_view ticket, const CallOptions& options) const {
  return WaitOrCancel(ClaimAsync(ticket, options.timeout), options.cancel);
}

Future<void> RemotePool::ClaimAsync(std::string_view ticket,
                                    std::optional<absl::Duration> timeout) const {
  const auto& [ref, pool] = *impl_;
  const absl::StatusOr<Ticket> lease = impl_->Parse(ticket);
  if (!lease.ok()) return impl_->RefuseTo("claim a lease on", lease.status());
  const std::shared_ptr<PeerCall> claim = pool->MakeClaim(ref.engine(), *lease);
  const ProgressEngine::Lock lock(*ref.engine());
  ref.port->Begin(*claim, pool->owner(), ref.TimeoutOf(timeout));
  if (const auto session = ref.Find(); session.ok())
    (*session)->lease_renewer->Keep(pool, *lease, claim);
  return Future<void>(claim);
}

absl::Status RemotePool::Release(std::string_view ticket, const CallOptions& options) const {
  return WaitOrCancel(ReleaseAsync(ticket, options.timeout), options.cancel);
}

Future<void> RemotePool::ReleaseAsync(std::string_view ticket,
                                      std::optional<absl::Duration> timeout) const {
  const auto& [ref, pool] = *impl_;
  const absl::StatusOr<Ticket> lease = impl_->Parse(ticket);
  if (!lease.ok()) return impl_->RefuseTo("release a lease on", lease.status());
  const std::shared_ptr<PeerCall> release = pool->MakeRelease(ref.engine(), *lease);
  const ProgressEngine::Lock lock(*ref.engine());
  if (const auto session = ref.Find(); session.ok()) (*session)->lease_renewer->Drop(*pool, *lease);
  ref.port->Begin(*release, pool->owner(), ref.TimeoutOf(timeout));
  return Future<void>(release);
}

}  // namespace tensorferry
