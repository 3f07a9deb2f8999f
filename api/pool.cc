// The owner's side of pools: Session::Expose, Pool and BlockLease.
#include "tensorferry/pool.h"

#include "api/session_impl.h"
#include "base/limits.h"
#include "worker/registered_ranges.h"

namespace tensorferry {

struct BlockLease::Impl {
  std::shared_ptr<ProgressEngine> engine;
  std::shared_ptr<Lease> lease;
  std::string ticket;
  ForkGuard fork_guard = {};
};

const std::string& BlockLease::ticket() const { return impl_->ticket; }

// Not analysed: a forked child cannot take the engine lock, and no other thread has its new signal.
Future<LeaseEnd> BlockLease::Returned() const ABSL_NO_THREAD_SAFETY_ANALYSIS {
  const auto watcher = std::make_shared<Signal<LeaseEnd>>(impl_->engine);
  if (const absl::Status status = impl_->fork_guard.Check(); !status.ok()) {
    watcher->Interrupt(status, status);
  } else {
    const ProgressEngine::Lock lock(*impl_->engine);
    impl_->lease->Watch(watcher);
  }
  return Future<LeaseEnd>(watcher, &watcher->value());
}

void BlockLease::Revoke() const {
  if (impl_->fork_guard.forked()) return;
  const ProgressEngine::Lock lock(*impl_->engine);
  impl_->lease->Revoke();
}

struct Pool::Impl {
  Impl(SessionRef ref, const Locator& locator) : ref(std::move(ref)), locator(locator) {}
  ~Impl() { Close(); }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  void Close() {
    if (pool == nullptr || ref.forked()) return;
    const auto unused = std::make_shared<Signal<bool>>(ref.engine());
    {
      const ProgressEngine::Lock lock(*ref.engine());
      if (const auto session = ref.Find(); session.ok()) (*session)->pools->Remove(*pool);
      pool->Close(absl::FailedPreconditionError("the pool is closed"));
      pool->WhenUnused([unused]() REQUIRES_ENGINE { unused->Raise(true); });
      registered = {};
    }
    unused->Wait(absl::InfiniteDuration()).IgnoreError();
    if (!unmapped.exchange(true)) ref.runtime->UnmapInPeers(GpuExtentsOf(pool->layers()));
  }

  const SessionRef ref;
  const Locator locator;
  std::shared_ptr<ExposedPool> pool;
  RegisteredRanges registered;
  std::atomic<bool> unmapped = false;
};

absl::StatusOr<Pool> Session::Expose(std::string_view name, const TensorGroup& layers,
                                     const ExposeOptions& options) {
  absl::StatusOr<Pool> pool = [&]() -> absl::StatusOr<Pool> {
    const SessionRef& ref = impl_->ref;
    FERRY_RETURN_IF_ERROR(impl_->CheckOpen());
    FERRY_RETURN_IF_ERROR(CheckSize("the name", name.size(), kMaxNameSize));
    Locator locator(ref.runtime->devices());
    const Access access = options.writable ? Access::kWrite : Access::kRead;
    FERRY_ASSIGN_OR_RETURN(auto tensors,
                           PagedTensor::From(layers, options.block_dim, access, locator));
    FERRY_ASSIGN_OR_RETURN(GpuEvents earlier_work, locator.RecordEvents(options.stream));
    const auto impl = std::make_shared<Pool::Impl>(ref, locator);
    for (const PagedTensor& tensor : tensors) {
      impl->registered.Add(ref.runtime->transports(), tensor.extent, tensor.gpu);
    }
    impl->pool = std::make_shared<ExposedPool>(std::string(name), std::move(tensors),
                                               std::move(earlier_work), options);
    FERRY_RETURN_IF_ERROR(impl_->With([&](WorkerSession& session) REQUIRES_ENGINE {
      FERRY_RETURN_IF_ERROR(locator.CheckAmong(session.devices));
      return session.pools->Add(impl->pool);
    }));
    return Pool(impl);
  }();
  return pool.ok() ? pool : impl_->InContext(pool.status(), "expose ", Quoted(name));
}

absl::StatusOr<BlockLease> Pool::Lease(std::vector<int64_t> index, const LeaseOptions& options) {
  const SessionRef& ref = impl_->ref;
  absl::StatusOr<BlockLease> lent = [&]() -> absl::StatusOr<BlockLease> {
    FERRY_RETURN_IF_ERROR(ref.CheckProcess());
    if (options.ttl <= absl::ZeroDuration()) return Invalid("ttl must be above 0");
    if (options.readers < 1) return Invalid("readers must be at least 1");
    auto blocks = std::make_shared<const BlockIndex>(std::move(index));
    FERRY_RETURN_IF_ERROR(impl_->pool->CheckIndex(*blocks));
    FERRY_ASSIGN_OR_RETURN(GpuEvents earlier_work, impl_->locator.RecordEvents(options.stream));
    auto lease = std::make_shared<tensorferry::Lease>(*ref.engine(), std::move(blocks),
                                                      std::move(earlier_work), options);
    const ProgressEngine::Lock lock(*ref.engine());
    FERRY_ASSIGN_OR_RETURN(const WorkerSession* session, ref.Find());
    if (session->rendezvous->draining()) return ShuttingDown();
    FERRY_ASSIGN_OR_RETURN(std::string ticket, impl_->pool->Lend(lease));
    return BlockLease(std::make_shared<BlockLease::Impl>(
        BlockLease::Impl{ref.engine(), std::move(lease), std::move(ticket)}));
  }();
  if (lent.ok()) return lent;
  return WithContext("lease blocks of the pool " + Quoted(impl_->pool->name()), lent.status());
}

void Pool::Close() { impl_->Close(); }

}  // namespace tensorferry
