#include "runtime/weights/publish/offered_version.h"

#include <algorithm>

#include "base/limits.h"

namespace tensorferry {

void OfferedVersion::SetStructures(Structures structures) {
  offer.set_structures(structures.checksum());
  structures_ = std::move(structures);
}

absl::Status OfferedVersion::SetShards(std::vector<LocalShard> shards, GpuEvents earlier_work) {
  FERRY_ASSIGN_OR_RETURN(manifest_, EncodeManifest(shards));
  for (const LocalShard& shard : shards) gpu_memory_.emplace_back(shard.gpu, shard.extent);
  for (size_t i = 0; i < shards.size(); ++i) {
    if (shards[i].spec.tie == i) offer.set_bytes(offer.bytes() + shards[i].view.byte_size());
  }
  shards_ = std::make_shared<std::vector<LocalShard>>(std::move(shards));
  earlier_work_ = std::move(earlier_work);
  offer.set_id(RandomId());
  offer.set_layout(Fnv1aHash(manifest_) ^ offer.structures());
  return absl::OkStatus();
}

void OfferedVersion::AwaitFilling(std::vector<uint32_t> target_of_shard, FillState state) {
  target_of_shard_ = std::move(target_of_shard);
  fill_state_ = std::move(state);
}

const ShardSpec& OfferedVersion::ServedShardOf(uint32_t target) const {
  const auto first = std::ranges::lower_bound(target_of_shard_, target);
  return shards()[shards()[first - target_of_shard_.begin()].spec.tie].spec;
}

void OfferedVersion::WatchForChanges(ProgressEngine& engine) {
  std::vector<std::optional<uint64_t>> samples(shards().size());
  for (size_t i = 0; i < shards().size() && earlier_work_.empty(); ++i) {
    const internal::MemoryGuard* guard = shards()[i].view.guard;
    if (shards()[i].gpu == nullptr && (guard == nullptr || guard->Check().ok()))
      samples[i] = SampleChecksum(shards()[i].bytes());
  }
  const ProgressEngine::Lock lock(engine);
  samples_ = std::move(samples);
}

absl::Status OfferedVersion::CheckUnchanged(uint32_t place) {
  const LocalShard& shard = shards()[place];
  if (change_.ok() && shard.view.guard != nullptr) change_ = shard.view.guard->Check();
  if (change_.ok()) change_ = gpu_memory_[place].Check(shard.spec.name);
  if (change_.ok() && watched() && samples_[place] &&
      samples_[place] != SampleChecksum(shard.bytes())) {
    change_ = ChangedSinceOffered(shard.spec.name);
  }
  return change_;
}

absl::Status OfferedVersion::CheckUnchanged(const v1::ReadShards& read) {
  for (int i = 0; i < read.shards_size() && offer.borrowed(); ++i) {
    if (i == 0 || read.shards(i) != read.shards(i - 1))
      FERRY_RETURN_IF_ERROR(CheckUnchanged(read.shards(i)));
  }
  return change_;
}

bool OfferedVersion::HasReached(FillState::Stage stage, uint32_t place, const Box& box) const {
  return target_of_shard_.empty() || fill_state_.HasReached(stage, target_of_shard_[place], box);
}

void OfferedVersion::AnswerOnceReached(Waiting waiting) {
  calls_.Add(*waiting.call);
  if (!TryAnswer(waiting)) waiting_.push_back(std::move(waiting));
}

void OfferedVersion::AnswerWhatIsFilled() {
  waiting_.remove_if([this](Waiting& waiting) REQUIRES_ENGINE { return TryAnswer(waiting); });
}

bool OfferedVersion::TryAnswer(Waiting& waiting) {
  if (waiting.call->over()) return true;
  for (Pieces& awaited = waiting.awaited; !awaited.empty(); awaited.pop_back()) {
    if (!HasReached(waiting.stage, awaited.back().first, awaited.back().second)) return false;
  }
  waiting.answer();
  return true;
}

absl::Status OfferedVersion::Describe(ServedCall& call) const {
  if (retiring_) return Retired();
  call.Answer(manifest_);
  return absl::OkStatus();
}

absl::Status OfferedVersion::ReadStructures(ServedCall& call) const {
  if (retiring_) return Retired();
  call.Answer(structures_.EncodeFrom(call.request().read_structures().first()));
  return absl::OkStatus();
}

absl::StatusOr<OfferedVersion::Pieces> OfferedVersion::Admit(ServedCall& call,
                                                             const v1::ReadShards& read,
                                                             const absl::Status& refusal) {
  const std::pair fetch(call.caller_id(), read.fetch().fetch_id());
  if (!attached_.contains(fetch)) FERRY_RETURN_IF_ERROR(retiring_ ? Retired() : refusal);
  absl::Status outside = absl::InvalidArgumentError("the read lies outside the published shards");
  Pieces pieces;
  pieces.reserve(read.shards_size());
  auto next = read.dims().begin();
  for (uint32_t place : read.shards()) {
    if (place >= shards().size()) return outside;
    const Box& held = shards()[place].spec.box;
    const auto rank = std::ssize(held.shape);
    if (2 * rank > read.dims().end() - next) return outside;
    Box box{Dims(next, next + rank), Dims(next + rank, next + 2 * rank)};
    next += 2 * rank;
    if (!held.Contains(box)) return outside;
    pieces.emplace_back(place, std::move(box));
  }
  FERRY_RETURN_IF_ERROR(CheckUnchanged(read));
  attached_.insert(fetch);
  return pieces;
}

absl::StatusOr<Payload> OfferedVersion::BytesOf(const Pieces& pieces) const {
  Payload payload;
  for (const auto& [place, box] : pieces) {
    FERRY_ASSIGN_OR_RETURN(StridedBytes bytes, shards()[place].BytesOf(box));
    payload.Append(std::move(bytes), shards()[place].gpu);
    FERRY_RETURN_IF_ERROR(CheckSize("the read", payload.size(), kMaxMessageSize));
  }
  payload.earlier_work = earlier_work_;
  return payload;
}

absl::Status OfferedVersion::Read(ServedCall& call, const v1::ReadShards& read,
                                  const absl::Status& refusal) {
  FERRY_ASSIGN_OR_RETURN(Pieces pieces, Admit(call, read, refusal));
  FERRY_ASSIGN_OR_RETURN(Payload bytes, BytesOf(pieces));
  AnswerOnceReached({call.shared_from_this(), FillState::kFilled, std::move(pieces),
                     [this, &call, &read, bytes = std::move(bytes)]()
                         REQUIRES_ENGINE mutable { SendBytes(call, read, std::move(bytes)); }});
  return absl::OkStatus();
}

void OfferedVersion::SendBytes(ServedCall& call, const v1::ReadShards& read, Payload bytes) {
  // The count comes first, because a fetch may return before its acknowledgement arrives here.
  bytes_sent_ += bytes.size();
  call.OnEnd([self = shared_from_this(), &read,
              size = bytes.size()](const absl::Status& status) REQUIRES_ENGINE {
    if (status.ok()) {
      self->CheckUnchanged(read).IgnoreError();  // The fetch asks for the outcome when it ends.
    } else {
      self->bytes_sent_ -= size;
    }
  });
  call.Answer({}, std::move(bytes));
}

absl::Status OfferedVersion::Checksum(ServedCall& call, const v1::ChecksumShards& asked,
                                      ProgressEngine& engine, const absl::Status& refusal) {
  FERRY_ASSIGN_OR_RETURN(Pieces pieces, Admit(call, asked.pieces(), refusal));
  ChecksumServer::Request request{call.shared_from_this(), asked.sampled(), {}, {}, {}};
  FERRY_ASSIGN_OR_RETURN(request.bytes, BytesOf(pieces));
  uint64_t offset = 0;
  for (const auto& [place, box] : pieces) {
    const ShardSpec& spec = shards()[place].spec;
    const uint64_t size = box.volume() * SizeOf(spec.dtype);
    request.pieces.push_back({std::exchange(offset, offset + size), size});
    if (!offer.borrowed())
      request.keys.push_back(absl::StrCat(spec.tie, box.ToString(), request.sampled));
  }
  AnswerOnceReached({call.shared_from_this(), FillState::kFilled, std::move(pieces),
                     [this, &engine, request = std::move(request)]()
                         REQUIRES_ENGINE mutable { checksums_.Add(engine, std::move(request)); }});
  return absl::OkStatus();
}

absl::Status OfferedVersion::ReadChanges(ServedCall& call, const v1::ReadChanges& asked,
                                         ProgressEngine& engine, const absl::Status& refusal) {
  FERRY_ASSIGN_OR_RETURN(Pieces pieces, Admit(call, asked.pieces(), refusal));
  PatchRequest request{.link_speed = asked.link_speed(),
                       .received = offer.replica() ? delta : nullptr,
                       .earlier_work = earlier_work_,
                       .cache = offer.borrowed() ? nullptr : &patches_.cache()};
  absl::Status malformed = absl::InvalidArgumentError("the request for changes is malformed");
  if (asked.dtypes_size() != std::ssize(pieces)) return malformed;
  uint64_t room = kMaxPieceSize;
  for (int i = 0; i < asked.dtypes_size(); ++i) {
    const auto& [place, box] = pieces[i];
    const LocalShard& shard = shards()[shards()[place].spec.tie];
    const auto dtype = static_cast<DType>(asked.dtypes(i));
    const uint64_t size = box.volume() * SizeOf(shard.spec.published_dtype);
    if (size == 0 || size > room || !CanCast(shard.spec.dtype, dtype)) return malformed;
    room -= size;
    request.pieces.push_back({&shard, box, dtype});
  }
  // A replica's own id is unknown until the master has answered, but its offer has it.
  if (asked.base() != (offer.replica() ? offer.edition() : instance_id.load())) {
    request.steps = Delta::StepsSince(asked.base(), delta);
    if (request.steps.empty()) {
      v1::Patches unknown;
      for (size_t i = 0; i < pieces.size(); ++i) unknown.add_of_pieces();
      return call.Answer(unknown.SerializeAsString()), absl::OkStatus();
    }
  }
  // Checksums alone are not worth waiting for: another source has them.
  Pieces awaited = request.steps.empty() ? Pieces() : pieces;
  auto answer = [this, &engine, &call, pieces = std::move(pieces),
                 request = std::move(request)]() REQUIRES_ENGINE mutable {
    for (size_t i = 0; i < pieces.size(); ++i)
      request.pieces[i].filled = HasReached(FillState::kFilled, pieces[i].first, pieces[i].second);
    patches_.Add(
        engine, *delta_threads, call.shared_from_this(), std::move(request),
        std::bind_front(&OfferedVersion::SendPatches, shared_from_this(), call.shared_from_this()));
  };
  AnswerOnceReached(
      {call.shared_from_this(), FillState::kPatchKnown, std::move(awaited), std::move(answer)});
  return absl::OkStatus();
}

void OfferedVersion::SendPatches(const std::shared_ptr<ServedCall>& call,
                                 absl::StatusOr<std::string> patches) {
  if (absl::IsFailedPrecondition(patches.status())) change_.Update(patches.status());
  absl::Status status = patches.status();
  if (status.ok() && !call->over())
    status = CheckUnchanged(call->request().read_changes().pieces());
  if (!status.ok()) call->Fail(status);
  if (!call->over()) {
    bytes_sent_ += patches->size();
    call->AnswerWithData(*std::move(patches));
  }
  NoteIfDrained();
}

void OfferedVersion::Detach(uint64_t member_id, std::optional<uint64_t> fetch_id) {
  attached_.erase(attached_.lower_bound({member_id, fetch_id.value_or(0)}),
                  attached_.upper_bound({member_id, fetch_id.value_or(UINT64_MAX)}));
  NoteIfDrained();
}

std::vector<uint64_t> OfferedVersion::ListReaders() const {
  std::vector<uint64_t> readers;
  for (const auto& [member_id, fetch_id] : attached_) {
    if (readers.empty() || readers.back() != member_id) readers.push_back(member_id);
  }
  return readers;
}

void OfferedVersion::Revoke(const absl::Status& status) {
  retiring_ = true;
  revoked_fetches_ += std::exchange(attached_, {}).size();
  waiting_.clear();
  checksums_.Stop();
  calls_.FailAll(status);
  NoteIfDrained();
}

void OfferedVersion::WhenFree(ProgressEngine::Closure then) {
  when_free_.push_back(std::move(then));
  NoteIfDrained();
}

void OfferedVersion::NoteRemoved() {
  delta.reset();
  patches_.cache().Clear();
  structures_ = {};
  drained_ = true;
}

void OfferedVersion::NoteIfDrained() {
  if (!retiring_ || !attached_.empty() || patches_.busy()) return;
  const std::shared_ptr<OfferedVersion> self = shared_from_this();
  for (ProgressEngine::Closure& then : std::exchange(when_free_, {})) {
    calls_.WhenEmpty([self, then = std::move(then)]() REQUIRES_ENGINE {
      // Either server may still be working for a failed call.
      if (self->patches_.busy()) return self->when_free_.push_back(then);
      self->checksums_.Stop(then);
    });
  }
}

}  // namespace tensorferry
