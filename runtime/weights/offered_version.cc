#include "runtime/weights/offered_version.h"

#include <algorithm>

#include "base/limits.h"

namespace tensorferry {

absl::Status Retired() { return absl::AbortedError("it has retired that version"); }

absl::Status OfferedVersion::SetShards(std::vector<LocalShard> shards, GpuEvents earlier_work) {
  FERRY_ASSIGN_OR_RETURN(manifest_, EncodeManifest(shards));
  shards_ = std::move(shards);
  earlier_work_ = std::move(earlier_work);
  offer.set_id(RandomId());
  offer.set_layout(Checksum(manifest_));
  return absl::OkStatus();
}

void OfferedVersion::AwaitFilling(std::vector<uint32_t> fillers) {
  fillers_ = std::move(fillers);
  for (size_t i = 0; i < fillers_.size(); ++i) {
    missing_.resize(std::max<size_t>(missing_.size(), fillers_[i] + 1));
    missing_[fillers_[i]] = {shards_[i].spec.box};
  }
}

void OfferedVersion::NoteFilled(uint32_t target, const Box& box) {
  if (target < missing_.size()) Subtract(missing_[target], box);
}

void OfferedVersion::AnswerWhatIsFilled() {
  waiting_.remove_if([this](Reading& reading) { return TryAnswer(reading); });
}

bool OfferedVersion::TryAnswer(Reading& reading) const {
  for (; !reading.call->over() && !reading.awaited.empty(); reading.awaited.pop_back()) {
    const auto& awaited = reading.awaited.back();
    const std::vector<Box>& missing = missing_[awaited.first];
    const auto lacks = [&](const Box& box) { return box.Overlaps(awaited.second); };
    if (std::any_of(missing.begin(), missing.end(), lacks)) return false;
  }
  reading.call->Answer({}, std::move(reading.bytes));
  return true;
}

absl::Status OfferedVersion::Describe(ServedCall& call) const {
  if (retiring_) return Retired();
  call.Answer(manifest_);
  return absl::OkStatus();
}

absl::Status OfferedVersion::Select(const v1::ReadShards& read, Reading& reading) const {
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
    reading.bytes.Append(std::move(bytes), shard.gpu);
    FERRY_RETURN_IF_ERROR(CheckSize("the read", reading.bytes.size(), kMaxMessageSize));
    if (!fillers_.empty()) reading.awaited.emplace_back(fillers_[place], std::move(box));
  }
  reading.bytes.earlier_work = earlier_work_;
  return absl::OkStatus();
}

absl::Status OfferedVersion::Read(ServedCall& call, const v1::ReadShards& read,
                                  const absl::Status& refusal) {
  const std::pair fetch(call.caller_id(), read.fetch().fetch_id());
  if (!attached_.contains(fetch)) FERRY_RETURN_IF_ERROR(retiring_ ? Retired() : refusal);
  Reading reading{call.shared_from_this(), {}, {}};
  FERRY_RETURN_IF_ERROR(Select(read, reading));
  attached_.insert(fetch);
  call.OnEnd([self = shared_from_this(), size = reading.bytes.size()](const absl::Status& status) {
    if (status.ok()) self->bytes_sent_ += size;
  });
  calls_.Add(call);
  if (!TryAnswer(reading)) waiting_.push_back(std::move(reading));
  return absl::OkStatus();
}

void OfferedVersion::Detach(uint64_t member_id, std::optional<uint64_t> fetch_id) {
  attached_.erase(attached_.lower_bound({member_id, fetch_id.value_or(0)}),
                  attached_.upper_bound({member_id, fetch_id.value_or(UINT64_MAX)}));
  NoteIfDrained();
}

void OfferedVersion::StopAdmitting() { retiring_ = true; }

void OfferedVersion::Revoke(const absl::Status& status) {
  retiring_ = true;
  revoked_fetches_ += std::exchange(attached_, {}).size();
  waiting_.clear();
  calls_.FailAll(status);
  NoteIfDrained();
}

void OfferedVersion::WhenFree(ProgressEngine::Task then) {
  when_free_.push_back(std::move(then));
  NoteIfDrained();
}

void OfferedVersion::NoteIfDrained() {
  if (!retiring_ || !attached_.empty()) return;
  const std::shared_ptr<OfferedVersion> self = shared_from_this();
  for (ProgressEngine::Task& then : std::exchange(when_free_, {}))
    calls_.WhenEmpty(std::move(then));
}

}  // namespace tensorferry
