#include "runtime/weights/publish/offered_version.h"

#include <algorithm>

#include "base/limits.h"

namespace tensorferry {

absl::Status OfferedVersion::SetShards(std::vector<LocalShard> shards, GpuEvents earlier_work) {
  FERRY_ASSIGN_OR_RETURN(manifest_, EncodeManifest(shards));
  shards_ = std::move(shards);
  for (const LocalShard& shard : shards_) gpu_memory_.emplace_back(shard.gpu, shard.extent);
  earlier_work_ = std::move(earlier_work);
  offer.set_id(RandomId());
  offer.set_layout(Fnv1aHash(manifest_));
  return absl::OkStatus();
}

void OfferedVersion::AwaitFilling(std::vector<uint32_t> target_of_shard) {
  target_of_shard_ = std::move(target_of_shard);
  for (size_t i = 0; i < target_of_shard_.size(); ++i) {
    missing_.resize(std::max<size_t>(missing_.size(), target_of_shard_[i] + 1));
    missing_[target_of_shard_[i]] = {shards_[i].spec.box};
  }
}

void OfferedVersion::WatchForChanges(ProgressEngine& engine) {
  std::vector<std::optional<uint64_t>> samples(shards_.size());
  for (size_t i = 0; i < shards_.size() && earlier_work_.empty(); ++i) {
    const internal::MemoryGuard* guard = shards_[i].view.guard;
    if (shards_[i].gpu == nullptr && (guard == nullptr || guard->Check().ok()))
      samples[i] = SampleChecksum(shards_[i].bytes());
  }
  const ProgressEngine::Lock lock(engine);
  samples_ = std::move(samples);
}

absl::Status OfferedVersion::CheckUnchanged(uint32_t place) {
  const LocalShard& shard = shards_[place];
  if (change_.ok() && shard.view.guard != nullptr) change_ = shard.view.guard->Check();
  if (change_.ok()) change_ = gpu_memory_[place].Check(shard.spec.name);
  if (change_.ok() && watched() && samples_[place] &&
      samples_[place] != SampleChecksum(shard.bytes())) {
    change_ = Error(absl::StatusCode::kFailedPrecondition, "it has changed ",
                    Quoted(shard.spec.name), " since it offered that version without a copy");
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

void OfferedVersion::NoteFilled(uint32_t target, const Box& box) {
  if (target < missing_.size()) Subtract(missing_[target], box);
}

void OfferedVersion::AnswerWhatIsFilled() {
  waiting_.remove_if([this](Reading& reading) REQUIRES_ENGINE { return TryAnswer(reading); });
}

bool OfferedVersion::TryAnswer(Reading& reading) {
  ServedCall& call = *reading.request.call;
  for (; !call.over() && !reading.awaited.empty(); reading.awaited.pop_back()) {
    const auto& awaited = reading.awaited.back();
    const std::vector<Box>& missing = missing_[awaited.first];
    const auto lacks = [&](const Box& box) { return box.Overlaps(awaited.second); };
    if (std::any_of(missing.begin(), missing.end(), lacks)) return false;
  }
  if (reading.checksums_on != nullptr) {
    checksums_.Add(*reading.checksums_on, std::move(reading.request));
  } else {
    call.Answer({}, std::move(reading.request.bytes));
  }
  return true;
}

absl::Status OfferedVersion::Describe(ServedCall& call) const {
  if (retiring_) return Retired();
  call.Answer(manifest_);
  return absl::OkStatus();
}

absl::Status OfferedVersion::Select(const v1::ReadShards& read, Reading& reading) {
  Payload& payload = reading.request.bytes;
  absl::Status outside = absl::InvalidArgumentError("the read lies outside the published shards");
  auto next = read.dims().begin();
  for (uint32_t place : read.shards()) {
    if (place >= shards_.size()) return outside;
    const LocalShard& shard = shards_[place];
    const auto rank = std::ssize(shard.spec.global_shape);
    if (2 * rank > read.dims().end() - next) return outside;
    Box box{Dims(next, next + rank), Dims(next + rank, next + 2 * rank)};
    next += 2 * rank;
    if (!shard.spec.box.Contains(box)) return outside;
    FERRY_ASSIGN_OR_RETURN(StridedBytes bytes, shard.BytesOf(box));
    if (reading.checksums_on != nullptr) {
      reading.request.pieces.push_back({payload.size(), bytes.size()});
      if (!offer.borrowed()) {
        reading.request.keys.push_back(
            absl::StrCat(shard.spec.tie, box.ToString(), reading.request.sampled));
      }
    }
    payload.Append(std::move(bytes), shard.gpu);
    FERRY_RETURN_IF_ERROR(CheckSize("the read", payload.size(), kMaxMessageSize));
    if (!target_of_shard_.empty())
      reading.awaited.emplace_back(target_of_shard_[place], std::move(box));
  }
  payload.earlier_work = earlier_work_;
  return CheckUnchanged(read);
}

absl::Status OfferedVersion::Admit(ServedCall& call, const v1::ReadShards& read,
                                   const absl::Status& refusal, Reading& reading) {
  const std::pair fetch(call.caller_id(), read.fetch().fetch_id());
  if (!attached_.contains(fetch)) FERRY_RETURN_IF_ERROR(retiring_ ? Retired() : refusal);
  reading.request.call = call.shared_from_this();
  FERRY_RETURN_IF_ERROR(Select(read, reading));
  attached_.insert(fetch);
  return absl::OkStatus();
}

absl::Status OfferedVersion::Read(ServedCall& call, const v1::ReadShards& read,
                                  const absl::Status& refusal) {
  Reading reading;
  FERRY_RETURN_IF_ERROR(Admit(call, read, refusal, reading));
  call.OnEnd([self = shared_from_this(), &read,
              size = reading.request.bytes.size()](const absl::Status& status) REQUIRES_ENGINE {
    if (!status.ok()) return;
    self->bytes_sent_ += size;
    self->CheckUnchanged(read).IgnoreError();  // The fetch asks for the outcome when it ends.
  });
  calls_.Add(call);
  if (!TryAnswer(reading)) waiting_.push_back(std::move(reading));
  return absl::OkStatus();
}

absl::Status OfferedVersion::Checksum(ServedCall& call, const v1::ChecksumShards& asked,
                                      ProgressEngine& engine, const absl::Status& refusal) {
  Reading reading;
  reading.request.sampled = asked.sampled();
  reading.checksums_on = &engine;
  FERRY_RETURN_IF_ERROR(Admit(call, asked.pieces(), refusal, reading));
  calls_.Add(call);
  if (!TryAnswer(reading)) waiting_.push_back(std::move(reading));
  return absl::OkStatus();
}

void OfferedVersion::Detach(uint64_t member_id, std::optional<uint64_t> fetch_id) {
  attached_.erase(attached_.lower_bound({member_id, fetch_id.value_or(0)}),
                  attached_.upper_bound({member_id, fetch_id.value_or(UINT64_MAX)}));
  NoteIfDrained();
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

void OfferedVersion::NoteIfDrained() {
  if (!retiring_ || !attached_.empty()) return;
  const std::shared_ptr<OfferedVersion> self = shared_from_this();
  for (ProgressEngine::Closure& then : std::exchange(when_free_, {})) {
    calls_.WhenEmpty([self, then = std::move(then)]() REQUIRES_ENGINE {
      self->checksums_.Stop(then);  // It may still be working for a failed call.
    });
  }
}

}  // namespace tensorferry
