#include "runtime/pools/exposed_pool.h"

#include <algorithm>
#include <array>

#include "base/limits.h"
#include "base/status.h"
#include "runtime/pools/aliasing_check.h"

namespace tensorferry {
namespace {

constexpr size_t kEndsRemembered = 10'000;

std::vector<int64_t> IndexOf(const v1::MoveBlocks& move) {
  if (move.short_index().empty()) return {move.index().begin(), move.index().end()};
  const uint32_t* first = move.short_index().data();
  return {first, first + move.short_index_size()};
}

}  // namespace

absl::Status LeaseEnded(LeaseEnd how) {
  constexpr std::array kCauses = {"has been released", "has expired", "was revoked",
                                  "ended when its reader died or left"};
  return Error(absl::StatusCode::kAborted, "the lease ", kCauses.at(static_cast<size_t>(how)));
}

Lease::Lease(ProgressEngine& engine, std::shared_ptr<const BlockIndex> index,
             GpuEvents earlier_work, const LeaseOptions& options)
    : index_(std::move(index)),
      earlier_work_(std::move(earlier_work)),
      ttl_(After(options.ttl, Instant()).time_since_epoch()),
      readers_(options.readers),
      timer_(engine, [this]() REQUIRES_ENGINE { OnTimer(); }) {}

void Lease::Begin(std::function<void(LeaseEnd)> on_end) {
  on_end_ = std::move(on_end);
  timer_.Set(expiry_ = Now() + ttl_);
}

absl::Status Lease::CheckUsableBy(uint64_t member_id) {
  if (!claimed_ && Now() >= expiry_) Abort(LeaseEnd::kExpired);
  if (end_) return LeaseEnded(*end_);
  return finished_.contains(member_id) ? absl::AbortedError("this worker has released the lease")
                                       : absl::OkStatus();
}

absl::Status Lease::CheckCovers(const BlockIndex& index) {
  if (sorted_.empty()) {
    sorted_ = index_->numbers();
    std::sort(sorted_.begin(), sorted_.end());
  }
  for (int64_t number : index.numbers()) {
    if (std::binary_search(sorted_.begin(), sorted_.end(), number)) continue;
    return Invalid("block ", number, " is not in the lease");
  }
  return absl::OkStatus();
}

void Lease::Use(ServedCall& call) {
  holders_.insert(call.caller_id());
  calls_.Add(call);
}

void Lease::Claim(uint64_t member_id) {
  holders_.insert(member_id);
  claimed_ = true;
  extended_ = false;
  timer_.Set(expiry_ = Now() + ttl_);
}

void Lease::OnDeparted(uint64_t member_id) {
  if (!holders_.contains(member_id) || finished_.contains(member_id)) return;
  // Other readers may have taken over the departed one's work.
  holders_.erase(member_id);
  const size_t unfinished = std::count_if(holders_.begin(), holders_.end(),
                                          [&](uint64_t id) { return !finished_.contains(id); });
  if (unfinished + finished_.size() >= readers_) return;
  reader_died_ = true;
  Release(member_id);
}

void Lease::Release(uint64_t member_id) {
  finished_.insert(member_id);
  // Calls under way may still finish, until the lease expires.
  if (finished_.size() >= readers_) End(reader_died_ ? LeaseEnd::kReaderDied : LeaseEnd::kReleased);
}

void Lease::OnTimer() {
  // A late timer means that this process was stopped or starved, so renewals may be unread.
  const Nanos slack = ttl_ / 4;
  if (claimed_ && Now() - expiry_ > slack && !std::exchange(extended_, true)) {
    return timer_.Set(expiry_ = Now() + slack);
  }
  Abort(LeaseEnd::kExpired);
}

void Lease::Abort(LeaseEnd how) {
  const std::shared_ptr<Lease> self = shared_from_this();
  calls_.FailAll(LeaseEnded(how));
  End(how);
}

void Lease::End(LeaseEnd how) {
  if (end_) return;
  end_ = how;
  const std::shared_ptr<Lease> self = shared_from_this();
  std::exchange(on_end_, nullptr)(how);
  calls_.WhenEmpty([self, how]() REQUIRES_ENGINE {
    self->timer_.Cancel();
    self->returned_ = true;
    for (const auto& watcher : std::exchange(self->watchers_, {})) watcher->Raise(how);
  });
}

void Lease::Watch(const std::shared_ptr<Signal<LeaseEnd>>& watcher) {
  if (returned_ && end_) return watcher->Raise(*end_);
  std::erase_if(watchers_, [](const auto& earlier) { return earlier->done(); });
  watchers_.push_back(watcher);
}

LeaseState Lease::Describe(std::string ticket) const {
  LeaseState state{std::move(ticket), index_->size(), {}, since_, claimed_};
  std::ranges::set_difference(holders_, finished_, std::back_inserter(state.holders));
  return state;
}

ExposedPool::ExposedPool(std::string name, std::vector<PagedTensor> layers, GpuEvents earlier_work,
                         const ExposeOptions& options)
    : name_(std::move(name)),
      layers_(std::move(layers)),
      earlier_work_(std::move(earlier_work)),
      options_(options) {
  v1::PoolLayout layout;
  layout.set_id(id_);
  layout.set_process(ProcessIdentity());
  layout.set_block_dim(options.block_dim);
  for (const PagedTensor& layer : layers_) {
    gpu_memory_.emplace_back(layer.gpu, layer.extent);
    v1::PoolLayout::Layer& described = *layout.add_layers();
    described.set_name(layer.name);
    described.set_dtype(static_cast<uint32_t>(layer.view.dtype));
    described.mutable_shape()->Add(layer.view.shape.begin(), layer.view.shape.end());
  }
  layout_ = layout.SerializeAsString();
}

absl::Status ExposedPool::CheckIndex(const BlockIndex& index) const {
  FERRY_RETURN_IF_ERROR(CheckCount("blocks", index.size(), kMaxBlocksInTransfer));
  for (const PagedTensor& layer : layers_) FERRY_RETURN_IF_ERROR(layer.CheckIndex(index));
  return absl::OkStatus();
}

absl::StatusOr<std::string> ExposedPool::Lend(const std::shared_ptr<Lease>& lease) {
  FERRY_RETURN_IF_ERROR(closed_);
  const uint64_t lease_id = RandomId();
  leases_.emplace(lease_id, lease);
  lease->Begin([this, lease_id](LeaseEnd how) REQUIRES_ENGINE {
    leases_.erase(lease_id);
    ended_.emplace(lease_id, how);
    ended_in_order_.push_back(lease_id);
    if (ended_in_order_.size() <= kEndsRemembered) return;
    ended_.erase(ended_in_order_.front());
    ended_in_order_.pop_front();
  });
  return TicketOf(id_, lease_id);
}

void ExposedPool::ForEachLease(const std::function<void(const LeaseState&)>& visit) const {
  for (const auto& [lease_id, lease] : leases_) visit(lease->Describe(TicketOf(id_, lease_id)));
}

void ExposedPool::Close(const absl::Status& status) {
  closed_.Update(status);
  calls_.FailAll(absl::AbortedError("its owner closed the pool"));
  for (const auto& [lease_id, lease] : Leases(leases_)) lease->Revoke();
}

void ExposedPool::OnDeparted(uint64_t member_id) {
  for (const auto& [lease_id, lease] : Leases(leases_)) lease->OnDeparted(member_id);
}

absl::StatusOr<std::shared_ptr<Lease>> ExposedPool::FindLease(uint64_t lease_id,
                                                              uint64_t member_id) {
  if (const auto found = leases_.find(lease_id); found != leases_.end()) {
    std::shared_ptr<Lease> lease = found->second;
    FERRY_RETURN_IF_ERROR(lease->CheckUsableBy(member_id));
    return lease;
  }
  if (const auto ended = ended_.find(lease_id); ended != ended_.end())
    return LeaseEnded(ended->second);
  return absl::AbortedError("there is no such lease: it ended long ago, or the ticket is wrong");
}

absl::Status ExposedPool::Move(ServedCall& call, const v1::MoveBlocks& move) {
  if (move.write() && !options_.writable) {
    return absl::PermissionDeniedError(
        "the pool is read-only; its owner can expose it as writable");
  }
  std::shared_ptr<Lease> lease;
  if (move.lease().lease_id() != 0) {
    FERRY_ASSIGN_OR_RETURN(lease, FindLease(move.lease().lease_id(), call.caller_id()));
  } else if (options_.require_lease) {
    return absl::PermissionDeniedError("the pool's blocks can be reached only with a ticket");
  }
  FERRY_ASSIGN_OR_RETURN(Payload blocks, Select(move, lease.get()));
  blocks.earlier_work = earlier_work_;
  if (lease != nullptr) {
    const GpuEvents& later = lease->earlier_work();
    blocks.earlier_work.insert(blocks.earlier_work.end(), later.begin(), later.end());
    lease->Use(call);
  }
  calls_.Add(call);
  if (move.write()) return call.Take(std::move(blocks)), absl::OkStatus();
  const bool releases = lease != nullptr && move.may_release() && blocks.size() > 0 &&
                        call.OnDelivery([lease, reader = call.caller_id()]()
                                            REQUIRES_ENGINE { lease->Release(reader); });
  call.Answer(releases ? "released" : "", std::move(blocks));
  return absl::OkStatus();
}

absl::StatusOr<Payload> ExposedPool::Select(const v1::MoveBlocks& move, Lease* lease) const {
  std::shared_ptr<const BlockIndex> index;
  if (lease != nullptr && move.whole_lease()) {
    index = lease->index();
  } else {
    index = std::make_shared<BlockIndex>(IndexOf(move));
    if (lease != nullptr) FERRY_RETURN_IF_ERROR(lease->CheckCovers(*index));
  }
  if (index->size() != move.block_count()) {
    return Invalid("the lease has ", index->size(), " blocks, but the caller gave ",
                   move.block_count(), " of its own");
  }
  if (move.write()) FERRY_RETURN_IF_ERROR(CheckDistinct(*index));

  std::vector<DimRange> slices;
  for (const auto& range : move.slices())
    slices.push_back({range.dim(), range.start(), range.stop()});
  Payload blocks;
  std::vector<std::string_view> names;
  for (uint32_t place : move.layers()) {
    if (place >= layers_.size()) return Invalid("the pool has no layer ", place);
    const PagedTensor& layer = layers_[place];
    FERRY_RETURN_IF_ERROR(gpu_memory_[place].Check(layer.name));
    FERRY_ASSIGN_OR_RETURN(const Box part,
                           ApplySlices(layer.view.shape, options_.block_dim, slices));
    const uint64_t size_before = blocks.size();
    FERRY_RETURN_IF_ERROR(layer.AppendTo(blocks, part, index));
    if (blocks.size() > size_before) names.push_back(layer.name);
  }
  FERRY_RETURN_IF_ERROR(blocks.CheckMemory(0, blocks.size()));
  if (move.write()) FERRY_RETURN_IF_ERROR(blocks.CheckAsDestination(names));
  FERRY_RETURN_IF_ERROR(CheckNoAliasing(move, layers_, *index, blocks));
  return blocks;
}

absl::Status ExposedPool::Claim(ServedCall& call, uint64_t lease_id) {
  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<Lease> lease, FindLease(lease_id, call.caller_id()));
  lease->Claim(call.caller_id());
  v1::LeaseTerms terms;
  terms.set_ttl_ns(lease->ttl().count());
  call.Answer(terms.SerializeAsString());
  return absl::OkStatus();
}

void ExposedPool::Release(ServedCall& call, uint64_t lease_id) {
  const absl::StatusOr<std::shared_ptr<Lease>> lease = FindLease(lease_id, call.caller_id());
  if (lease.ok()) (*lease)->Release(call.caller_id());
  call.Answer();
}

}  // namespace tensorferry
