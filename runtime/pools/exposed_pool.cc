#include "runtime/pools/exposed_pool.h"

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

ExposedPool::ExposedPool(ProgressEngine& engine, std::string name, std::vector<PagedTensor> layers,
                         GpuEvents earlier_work, const ExposeOptions& options)
    : name_(std::move(name)),
      layers_(std::move(layers)),
      earlier_work_(std::move(earlier_work)),
      options_(options),
      tickets_(engine) {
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

absl::Status ExposedPool::Lend(const Ticket& ticket, const std::shared_ptr<Lease>& lease) {
  FERRY_RETURN_IF_ERROR(closed_);
  // A lease that had returned would tell the owner to reuse blocks that the first may still lend.
  if (leases_.contains(ticket) || tickets_.HasEnded(ticket)) {
    return absl::AlreadyExistsError(
        "a lease has already been made under that ticket; each serves once in a pool");
  }
  if (const absl::Status open = ticket.in_advance() ? tickets_.CheckOpen(ticket) : absl::OkStatus();
      !open.ok()) {
    tickets_.Refuse(ticket, open);
    lease->Begin([](LeaseEnd) {});
    lease->Expire();
    return absl::OkStatus();
  }
  leases_.emplace(ticket, lease);
  lease->Begin([this, ticket](LeaseEnd how) REQUIRES_ENGINE { NoteEnd(ticket, how); });
  CatchUp(*lease, tickets_.Take(ticket));
  return absl::OkStatus();
}

void ExposedPool::NoteEnd(const Ticket& ticket, LeaseEnd how) {
  leases_.erase(ticket);
  if (ticket.in_advance()) return tickets_.NoteEnd(ticket, how);
  ended_.emplace(ticket.id, how);
  ended_in_order_.push_back(ticket.id);
  if (ended_in_order_.size() <= kEndsRemembered) return;
  ended_.erase(ended_in_order_.front());
  ended_in_order_.pop_front();
}

// The outcome should not depend on whether the lease came just before these or just after.
void ExposedPool::CatchUp(Lease& lease, const EarlyUse& early) {
  for (const uint64_t member_id : early.callers) lease.AddHolder(member_id);
  for (const std::weak_ptr<ServedCall>& waiting : early.calls) {
    const std::shared_ptr<ServedCall> call = waiting.lock();
    if (call == nullptr || call->over()) continue;
    if (const absl::Status status = Serve(*call); !status.ok()) call->Fail(status);
  }
  for (const uint64_t member_id : early.released) lease.Release(member_id);
  for (const uint64_t member_id : early.departed) lease.OnDeparted(member_id);
}

void ExposedPool::ForEachLease(const std::function<void(const LeaseState&)>& visit) const {
  for (const auto& [ticket, lease] : leases_) visit(lease->Describe(ticket.ToText(id_)));
}

void ExposedPool::Close(const absl::Status& status) {
  closed_.Update(status);
  const absl::Status for_peers = absl::AbortedError("its owner closed the pool");
  StopWaiting(for_peers);
  calls_.FailAll(for_peers);
  for (const auto& [ticket, lease] : Leases(leases_)) lease->Revoke();
}

void ExposedPool::OnDeparted(uint64_t member_id) {
  tickets_.OnDeparted(member_id);
  for (const auto& [ticket, lease] : Leases(leases_)) lease->OnDeparted(member_id);
}

absl::Status ExposedPool::Serve(ServedCall& call) {
  const bool claims = call.request().has_claim_lease();
  const v1::MoveBlocks& move = call.request().move_blocks();
  if (move.write() && !options_.writable) {
    return absl::PermissionDeniedError(
        "the pool is read-only; its owner can expose it as writable");
  }
  const Ticket ticket = Ticket::From(claims ? call.request().claim_lease() : move.lease());
  if (!claims && ticket.empty()) {
    if (!options_.require_lease) return Move(call, move, nullptr);
    return absl::PermissionDeniedError("the pool's blocks can be reached only with a ticket");
  }
  const auto found = leases_.find(ticket);
  if (found == leases_.end()) return AwaitLease(ticket, call);
  const std::shared_ptr<Lease> lease = found->second;
  FERRY_RETURN_IF_ERROR(lease->CheckUsableBy(call.caller_id()));
  if (!claims) return Move(call, move, lease);
  lease->Claim(call.caller_id());
  v1::LeaseTerms terms;
  terms.set_ttl_ns(lease->ttl().count());
  call.Answer(terms.SerializeAsString());
  return absl::OkStatus();
}

absl::Status ExposedPool::AwaitLease(const Ticket& ticket, ServedCall& call) {
  if (ticket.in_advance()) {
    const v1::MoveBlocks& move = call.request().move_blocks();
    if (!move.write() || move.only_waits()) return tickets_.Hold(ticket, call);
    FERRY_RETURN_IF_ERROR(tickets_.CheckOpen(ticket));
  } else if (const auto ended = ended_.find(ticket.id); ended != ended_.end()) {
    return LeaseEnded(ended->second);
  }
  return absl::AbortedError("there is no such lease: it ended long ago, or the ticket is wrong");
}

absl::Status ExposedPool::Move(ServedCall& call, const v1::MoveBlocks& move,
                               const std::shared_ptr<Lease>& lease) {
  if (move.only_waits()) return call.Answer(), absl::OkStatus();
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

void ExposedPool::Release(const Ticket& ticket, uint64_t member_id) {
  if (const auto found = leases_.find(ticket); found != leases_.end()) {
    const std::shared_ptr<Lease> lease = found->second;
    if (lease->CheckUsableBy(member_id).ok()) lease->Release(member_id);
  } else if (ticket.in_advance()) {
    tickets_.NoteRelease(ticket, member_id);
  }
}

}  // namespace tensorferry
