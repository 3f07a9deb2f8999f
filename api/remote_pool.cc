// The side of pools that reads and writes.
#include "api/session_impl.h"
#include "base/limits.h"
#include "runtime/rendezvous/operation_chain.h"
#include "tensorferry/pool.h"
#include "worker/registered_ranges.h"

namespace tensorferry {

struct RemotePool::Impl {
  absl::StatusOr<BlockPlan> Plan(const Blocks& blocks, const TensorGroup& local, bool write,
                                 Locator& locator) const {
    FERRY_RETURN_IF_ERROR(anchor.runtime->fork_guard().Check());
    return pool->Plan(blocks, local, write, locator);
  }

  Future<void> Move(const Blocks& blocks, const TensorGroup& local, bool write,
                    const BlockOptions& options) const {
    Locator locator(anchor.runtime->devices());
    absl::StatusOr<BlockPlan> plan = Plan(blocks, local, write, locator);
    return plan.ok() ? Run(*std::move(plan), locator, options) : Refuse(write, plan.status());
  }

  Future<void> Run(BlockPlan plan, const Locator& locator, const BlockOptions& options) const;
  std::deque<OperationChain::Step> StepsOf(BlockPlan plan, const BlockOptions& options) const;
  Future<void> Refuse(bool write, const absl::Status& status) const;
  static absl::StatusOr<PreparedTransfer> Prepare(const std::shared_ptr<Impl>& self,
                                                  const Blocks& blocks, const TensorGroup& local,
                                                  bool write);
  absl::StatusOr<uint64_t> LeaseOf(std::string_view ticket, const char* action) const;
  std::string Describe(bool write) const { return pool->Describe(write ? "write" : "read"); }

  SessionAnchor anchor;
  std::shared_ptr<const OpenedPool> pool;
};

struct PreparedTransfer::Impl {
  std::shared_ptr<RemotePool::Impl> remote;
  Locator locator;
  BlockPlan plan = {};
  RegisteredRanges registered = {};
};

Future<void> RemotePool::Impl::Refuse(bool write, const absl::Status& status) const {
  auto call = std::make_shared<PeerCall>(anchor.engine(), "", Describe(write));
  call->Refuse(status, pool->owner(), anchor.port->session());
  return Future<void>(std::move(call));
}

std::deque<OperationChain::Step> RemotePool::Impl::StepsOf(BlockPlan plan,
                                                           const BlockOptions& options) const {
  const auto move =
      std::make_shared<PeerCall>(anchor.engine(), std::move(plan.request), Describe(plan.write));
  plan.write ? move->SendWithAsk(std::move(plan.local))
             : move->ReceiveWithAnswer(std::move(plan.local));
  std::deque<OperationChain::Step> steps = {{move}};
  // Before the release, upon which the owner may leave.
  if (!options.notice.empty()) {
    auto notice =
        std::make_shared<SendOperation>(anchor.engine(), Key{options.notice}, options.meta);
    notice->envelope.kind = Envelope::Kind::kGroup;
    steps.push_back(
        {.operation = std::move(notice), .context = "the blocks moved, but the notice failed"});
  }
  if (plan.lease_id != 0 && options.release) {
    // The bytes are in place either way, and an owner that does not hear lets the lease expire.
    steps.push_back({pool->MakeRelease(anchor.engine(), plan.lease_id), /*may_fail=*/true});
  }
  return steps;
}

Future<void> RemotePool::Impl::Run(BlockPlan plan, const Locator& locator,
                                   const BlockOptions& options) const {
  const bool write = plan.write;
  const uint64_t released = options.release ? plan.lease_id : 0;
  absl::StatusOr<Future<void>> future = [&]() -> absl::StatusOr<Future<void>> {
    FERRY_RETURN_IF_ERROR(anchor.runtime->fork_guard().Check());
    FERRY_RETURN_IF_ERROR(CheckSize("the notice's name", options.notice.size(), kMaxNameSize));
    FERRY_RETURN_IF_ERROR(CheckSize("the metadata", options.meta.size(), kMaxMetaSize));
    if (options.notice.empty() && !options.meta.empty()) return Invalid("meta needs a notice");
    FERRY_ASSIGN_OR_RETURN(plan.local.earlier_work, locator.RecordEvents(options.stream));
    const auto chain = std::make_shared<OperationChain>(anchor.engine(), anchor.port, pool->owner(),
                                                        StepsOf(std::move(plan), options));
    const ProgressEngine::Lock lock(*anchor.engine());
    FERRY_ASSIGN_OR_RETURN(const WorkerSession* session, anchor.Find());
    FERRY_RETURN_IF_ERROR(locator.CheckAmong(session->devices));
    if (released != 0) {
      chain->Then([chain, released, port = anchor.port, claims = session->claims.get()] {
        if (chain->status().ok() && port->rendezvous() != nullptr) claims->Drop(released);
      });
    }
    chain->Begin(anchor.TimeoutOf(options.timeout));
    return Future<void>(chain);
  }();
  return future.ok() ? *std::move(future) : Refuse(write, future.status());
}

absl::StatusOr<PreparedTransfer> RemotePool::Impl::Prepare(const std::shared_ptr<Impl>& self,
                                                           const Blocks& blocks,
                                                           const TensorGroup& local, bool write) {
  const WorkerRuntime& runtime = *self->anchor.runtime;
  const auto prepared = std::make_shared<PreparedTransfer::Impl>(
      PreparedTransfer::Impl{self, Locator(runtime.devices())});
  absl::StatusOr<BlockPlan> plan = self->Plan(blocks, local, write, prepared->locator);
  if (!plan.ok()) return self->Refuse(write, plan.status()).Wait();
  for (const auto& [extent, gpu] : std::exchange(plan->extents, {})) {
    prepared->registered.Add(runtime.transports(), extent, gpu);
  }
  prepared->plan = *std::move(plan);
  return PreparedTransfer(prepared);
}

absl::StatusOr<uint64_t> RemotePool::Impl::LeaseOf(std::string_view ticket,
                                                   const char* action) const {
  FERRY_RETURN_IF_ERROR(anchor.runtime->fork_guard().Check());
  absl::StatusOr<uint64_t> lease = ParseTicket(ticket, pool->id());
  if (lease.ok()) return lease;
  return WithContext(absl::StrCat(pool->Describe(action), " ", Quoted(pool->owner())),
                     lease.status());
}

Future<void> PreparedTransfer::Run(const BlockOptions& options) const {
  return impl_->remote->Run(impl_->plan, impl_->locator, options);
}

absl::StatusOr<RemotePool> Session::Open(std::string_view name, std::string_view owner,
                                         const CallOptions& options) {
  const std::shared_ptr<PeerCall> open =
      OpenedPool::MakeOpen(impl_->runtime->engine(), std::string(name));
  absl::StatusOr<SessionAnchor> anchor = impl_->Anchor();
  if (absl::Status status = CheckSize("the name", name.size(), kMaxNameSize); !status.ok())
    anchor = status;
  if (!anchor.ok()) {
    open->Refuse(anchor.status(), owner, this->name());
    return open->status();
  }
  FERRY_RETURN_IF_ERROR(anchor->Run(open, std::string(owner), options));
  FERRY_ASSIGN_OR_RETURN(OpenedPool pool,
                         OpenedPool::From(std::string(name), std::string(owner), *open));
  return RemotePool(std::make_shared<RemotePool::Impl>(
      RemotePool::Impl{*std::move(anchor), std::make_shared<const OpenedPool>(std::move(pool))}));
}

const std::vector<RemotePool::Layer>& RemotePool::layers() const { return impl_->pool->layers(); }

int RemotePool::block_dim() const { return impl_->pool->block_dim(); }

Future<void> RemotePool::Read(const Blocks& blocks, const TensorGroup& out,
                              const BlockOptions& options) const {
  return impl_->Move(blocks, out, /*write=*/false, options);
}

Future<void> RemotePool::Write(const Blocks& blocks, const TensorGroup& in,
                               const BlockOptions& options) const {
  return impl_->Move(blocks, in, /*write=*/true, options);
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
  const auto& [anchor, pool] = *impl_;
  FERRY_ASSIGN_OR_RETURN(const uint64_t lease, impl_->LeaseOf(ticket, "claim a lease on"));
  const std::shared_ptr<PeerCall> claim = pool->MakeClaim(anchor.engine(), lease);
  FERRY_RETURN_IF_ERROR(anchor.Run(claim, pool->owner(), options));
  const ProgressEngine::Lock lock(*anchor.engine());
  FERRY_ASSIGN_OR_RETURN(const WorkerSession* session, anchor.Find());
  session->claims->Keep(pool, lease, *claim);
  return absl::OkStatus();
}

absl::Status RemotePool::Release(std::string_view ticket, const CallOptions& options) const {
  const auto& [anchor, pool] = *impl_;
  FERRY_ASSIGN_OR_RETURN(const uint64_t lease, impl_->LeaseOf(ticket, "release a lease on"));
  {
    const ProgressEngine::Lock lock(*anchor.engine());
    if (const auto session = anchor.Find(); session.ok()) (*session)->claims->Drop(lease);
  }
  return anchor.Run(pool->MakeRelease(anchor.engine(), lease), pool->owner(), options);
}

}  // namespace tensorferry
