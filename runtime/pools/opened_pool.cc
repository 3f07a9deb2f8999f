#include "runtime/pools/opened_pool.h"

#include <numeric>

#include "base/limits.h"
#include "runtime/pools/aliasing_check.h"
#include "tensor/dtype.h"

namespace tensorferry {
namespace {

constexpr char kNotLeasedYet[] = "it has made no lease under that ticket yet, or does not answer";

void SetIndex(const std::vector<int64_t>& numbers, v1::MoveBlocks& move) {
  auto& short_index = *move.mutable_short_index();
  short_index.Resize(static_cast<int>(numbers.size()), 0);
  uint32_t* next = short_index.mutable_data();
  uint64_t bits = 0;
  for (const int64_t number : numbers) {
    *next++ = static_cast<uint32_t>(number);
    bits |= number;
  }
  if (bits <= UINT32_MAX) return;
  short_index.Clear();
  move.mutable_index()->Add(numbers.begin(), numbers.end());
}

absl::StatusOr<std::shared_ptr<const BlockIndex>> LocalIndex(const Blocks& blocks,
                                                             const PagedTensor& first) {
  const size_t count = blocks.local_index ? blocks.local_index->size()
                       : blocks.index     ? blocks.index->size()
                                          : first.block_count();
  FERRY_RETURN_IF_ERROR(CheckCount("blocks", count, kMaxBlocksInTransfer));
  if (blocks.index && blocks.index->size() != count) {
    return Invalid("the index has ", blocks.index->size(), " of the owner's blocks, but ", count,
                   " of the caller's");
  }
  if (blocks.local_index) return std::make_shared<const BlockIndex>(*blocks.local_index);
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return std::make_shared<const BlockIndex>(std::move(numbers));
}

}  // namespace

// Two serialised messages in a row parse as one.
void BlockPlan::AllowRelease() {
  v1::PeerRequest more;
  more.mutable_move_blocks()->set_may_release(true);
  more.AppendToString(&request);
}

absl::StatusOr<OpenedPool> OpenedPool::From(std::string name, std::string owner,
                                            const PeerCall& open) {
  v1::PoolLayout layout;
  if (!layout.ParseFromString(open.answer())) {
    return Error(absl::StatusCode::kDataLoss, owner, " sent a malformed layout");
  }
  OpenedPool pool;
  pool.name_ = std::move(name);
  pool.owner_ = std::move(owner);
  pool.id_ = layout.id();
  pool.in_this_process_ = layout.process() == ProcessIdentity();
  pool.block_dim_ = layout.block_dim();
  for (const v1::PoolLayout::Layer& layer : layout.layers()) {
    pool.places_[layer.name()] = pool.layers_.size();
    pool.layers_.push_back({layer.name(), static_cast<DType>(layer.dtype()),
                            Dims(layer.shape().begin(), layer.shape().end())});
  }
  return pool;
}

absl::StatusOr<uint32_t> OpenedPool::Fit(const PagedTensor& local, const Blocks& blocks) const {
  const auto place = places_.find(local.name);
  if (place == places_.end()) {
    std::vector<std::string> names;
    names.reserve(layers_.size());
    for (const RemotePool::Layer& layer : layers_) names.push_back(Quoted(layer.name));
    return Error(absl::StatusCode::kNotFound, "the pool has no such layer, but ", ListNames(names));
  }
  const RemotePool::Layer& layer = layers_[place->second];
  FERRY_ASSIGN_OR_RETURN(const Box part, ApplySlices(layer.shape, block_dim_, blocks.slices));
  Dims expected = part.shape;
  if (expected.size() == local.view.shape.size()) expected[local.block_dim] = local.block_count();
  if (layer.dtype == local.view.dtype && expected == local.view.shape) return place->second;
  return Invalid("the pool has ", DescribeTensor(layer.dtype, part.shape),
                 blocks.slices.empty() ? "" : " once sliced", " but the caller has ",
                 DescribeTensor(local.view.dtype, local.view.shape), "; only dimension ",
                 block_dim_, ", which counts blocks, may differ");
}

absl::StatusOr<BlockPlan> OpenedPool::Plan(const Blocks& blocks, const TensorGroup& local,
                                           bool write, Locator& locator) const {
  if (blocks.ticket.empty() && !blocks.index) return Invalid("give a ticket or an index");
  BlockPlan plan;
  plan.write = write;
  if (!blocks.ticket.empty()) {
    FERRY_ASSIGN_OR_RETURN(plan.ticket, Ticket::Parse(blocks.ticket, id_));
  }
  const Access access = write ? Access::kRead : Access::kWrite;
  FERRY_ASSIGN_OR_RETURN(const auto tensors, PagedTensor::From(local, block_dim_, access, locator));
  FERRY_ASSIGN_OR_RETURN(const auto index, LocalIndex(blocks, tensors[0]));
  if (!write) FERRY_RETURN_IF_ERROR(CheckDistinct(*index));

  v1::PeerRequest request;
  v1::MoveBlocks& move = *request.mutable_move_blocks();
  std::vector<std::string_view> names;
  for (const PagedTensor& tensor : tensors) {
    const uint64_t size_before = plan.local.size();
    const absl::StatusOr<uint32_t> place = Fit(tensor, blocks);
    if (!place.ok()) return InLayer(tensor.name, place.status());
    move.add_layers(*place);
    FERRY_RETURN_IF_ERROR(
        WithContext(blocks.local_index ? "in the caller's tensors"
                                       : "in the caller's tensors, for which no index was given",
                    tensor.AppendTo(plan.local, Box::Whole(tensor.view.shape), index)));
    plan.extents.emplace_back(tensor.extent, tensor.gpu);
    if (plan.local.size() > size_before) names.push_back(tensor.name);
  }
  if (!write) FERRY_RETURN_IF_ERROR(plan.local.CheckAsDestination(names));
  if (in_this_process_) DescribeCallersBlocks(tensors, *index, move);
  *move.mutable_lease() = plan.ticket.ToName(id_);
  move.set_write(write);
  move.set_block_count(index->size());
  move.set_whole_lease(!blocks.index);
  if (blocks.index) SetIndex(*blocks.index, move);
  for (const DimRange& slice : blocks.slices) {
    v1::MoveBlocks::Range& range = *move.add_slices();
    range.set_dim(slice.dim);
    range.set_start(slice.start);
    range.set_stop(slice.stop);
  }
  plan.request = request.SerializeAsString();
  return plan;
}

std::string OpenedPool::Describe(const char* action) const {
  return absl::StrCat(action, " the pool ", Quoted(name_), " of");
}

std::shared_ptr<PeerCall> OpenedPool::MakeMove(std::shared_ptr<ProgressEngine> engine,
                                               BlockPlan plan) const {
  auto call = std::make_shared<PeerCall>(std::move(engine), std::move(plan.request),
                                         Describe(plan.write ? "write" : "read"));
  plan.write ? call->SetRequestPayload(std::move(plan.local))
             : call->SetAnswerDestination(std::move(plan.local));
  if (plan.ticket.in_advance() && !plan.write) call->set_no_answer_reason(kNotLeasedYet);
  return call;
}

std::shared_ptr<PeerCall> OpenedPool::MakeWait(std::shared_ptr<ProgressEngine> engine,
                                               const Ticket& ticket) const {
  v1::PeerRequest request;
  v1::MoveBlocks& move = *request.mutable_move_blocks();
  *move.mutable_lease() = ticket.ToName(id_);
  move.set_write(true);
  move.set_only_waits(true);
  auto call =
      std::make_shared<PeerCall>(std::move(engine), request.SerializeAsString(), Describe("write"));
  call->set_no_answer_reason(kNotLeasedYet);
  return call;
}

std::shared_ptr<PeerCall> OpenedPool::MakeClaim(std::shared_ptr<ProgressEngine> engine,
                                                const Ticket& ticket) const {
  v1::PeerRequest request;
  *request.mutable_claim_lease() = ticket.ToName(id_);
  auto call = std::make_shared<PeerCall>(std::move(engine), request.SerializeAsString(),
                                         Describe("claim a lease on"));
  call->set_urgent();  // A renewal must not wait behind a queue of reads.
  if (ticket.in_advance()) call->set_no_answer_reason(kNotLeasedYet);
  return call;
}

std::shared_ptr<PeerCall> OpenedPool::MakeRelease(std::shared_ptr<ProgressEngine> engine,
                                                  const Ticket& ticket) const {
  v1::PeerRequest request;
  *request.mutable_release_lease() = ticket.ToName(id_);
  return std::make_shared<PeerCall>(std::move(engine), request.SerializeAsString(),
                                    Describe("release a lease on"));
}

}  // namespace tensorferry
