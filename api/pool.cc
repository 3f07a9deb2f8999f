// The owner's side of pools: Session::Expose, Pool, BlockLease and MakeTicket.
#include "tensorferry/pool.h"

#include "absl/time/clock.h"

#include "api/session_impl.h"
#include "base/limits.h"
#include "worker/peer_unmapping.h"
#include "worker/registered_ranges.h"

namespace tensorferry {

namespace {

absl::StatusOr<Ticket> TicketToLeaseUnder(const std::string& text) {
  if (text.empty()) return Ticket{.id = RandomId()};
  absl::StatusOr<Ticket> ticket = Ticket::Parse(text, /*pool_id=*/0);
  if (ticket.ok() && ticket->in_advance()) return ticket;
  return Invalid(Quoted(text), " is not a ticket from make_ticket or MakeTicket");
}

}  // namespace

absl::StatusOr<std::string> MakeTicket(absl::Duration ttl) {
  const absl::StatusOr<Ticket> ticket = Ticket::MakeInAdvance(ttl, absl::Now());
  if (!ticket.ok()) return WithContext("make a ticket", ticket.status());
  return ticket->ToText(/*pool_id=*/0);
}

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
  // NOLINTNEXTLINE(bugprone-exception-escape): a shared_ptr owns `unmapping`.
  ~Impl() { Close().Wait().IgnoreError(); }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  Future<void> Close() {
    if (pool == nullptr) return {};
    if (!ref.forked()) {
      const ProgressEngine::Lock lock(*ref.engine());
      if (const auto session = ref.Find(); session.ok()) (*session)->pools->Remove(*pool);
      pool->Close(absl::FailedPreconditionError("the pool is closed"));
      if (!std::exchange(closed, true)) {
        pool->WhenUnused(std::bind_front(&PeerUnmapping::Begin, unmapping,
                                         std::ref(ref.runtime->links()),
                                         GpuExtentsOf(pool->layers())));
      }
      registered = {};
    }
    return Future<void>(unmapping);
  }

  const SessionRef ref;
  const Locator locator;
  std::shared_ptr<ExposedPool> pool;
  RegisteredRanges registered;
  bool closed GUARDED_BY_ENGINE = false;
  // The last step of closing.
  const std::shared_ptr<PeerUnmapping> unmapping = std::make_shared<PeerUnmapping>(ref.engine());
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
    impl->pool = std::make_shared<ExposedPool>(*ref.engine(), std::string(name), std::move(tensors),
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
    FERRY_ASSIGN_OR_RETURN(const Ticket ticket, TicketToLeaseUnder(options.ticket));
    auto blocks = std::make_shared<const BlockIndex>(std::move(index));
    FERRY_RETURN_IF_ERROR(impl_->pool->CheckIndex(*blocks));
    FERRY_ASSIGN_OR_RETURN(GpuEvents earlier_work, impl_->locator.RecordEvents(options.stream));
    auto lease = std::make_shared<tensorferry::Lease>(*ref.engine(), std::move(blocks),
                                                      std::move(earlier_work), options);
    const ProgressEngine::Lock lock(*ref.engine());
    FERRY_ASSIGN_OR_RETURN(const WorkerSession* session, ref.Find());
    if (session->rendezvous->draining()) return ShuttingDown();
    FERRY_RETURN_IF_ERROR(impl_->pool->Lend(ticket, lease));
    return BlockLease(std::make_shared<BlockLease::Impl>(
        BlockLease::Impl{ref.engine(), std::move(lease), ticket.ToText(impl_->pool->id())}));
  }();
  if (lent.ok()) return lent;
  return WithContext("lease blocks of the pool " + Quoted(impl_->pool->name()), lent.status());
}

void Pool::Close() { CloseAsync().Wait().IgnoreError(); }

Future<void> Pool::CloseAsync() { return impl_->Close(); }

}  // namespace tensorferry
