#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <optional>
#include <set>
#include <stop_token>
#include <string>
#include <vector>

#include "base/ownership.h"
#include "devices/allocation_check.h"
#include "proto/directory.pb.h"
#include "runtime/calls/served_call.h"
#include "runtime/weights/publish/checksum_server.h"
#include "runtime/weights/publish/fill_state.h"
#include "runtime/weights/publish/patch_server.h"
#include "runtime/weights/publish/snapshot.h"
#include "runtime/weights/structures.h"

namespace tensorferry {

// The serving end of a publication: a publisher's version, or a replica that a fetch fills. The
// user's Publication and the session's PublicationTable share it. One thread sets it up before it
// is added to the table; from then on its shards and offer are fixed.
class OfferedVersion : public std::enable_shared_from_this<OfferedVersion> {
 public:
  // Before SetShards, and likewise part of the set-up.
  void SetStructures(Structures structures) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  absl::Status SetShards(std::vector<LocalShard> shards, GpuEvents earlier_work);
  const std::vector<LocalShard>& shards() const { return *shards_; }
  const std::shared_ptr<const std::vector<LocalShard>>& shared_shards() const { return shards_; }
  uint64_t bytes_sent() const { return bytes_sent_; }

  // Samples borrowed host memory; call it without the engine lock. From then on a read fails if its
  // shard's sample has changed, and change() keeps that error.
  void WatchForChanges(ProgressEngine& engine);
  bool watched() const REQUIRES_ENGINE { return !samples_.empty(); }
  absl::Status CheckUnchanged(uint32_t place) REQUIRES_ENGINE;
  const absl::Status& change() const REQUIRES_ENGINE { return change_; }

  // For a replica: reads of a shard wait until the fetch has filled the shard's target.
  // AwaitFilling is part of the set-up, and so takes no lock.
  void AwaitFilling(std::vector<uint32_t> target_of_shard,
                    FillState state) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  // The shard under whose name a target's patches are kept.
  const ShardSpec& ServedShardOf(uint32_t target) const;
  FillState& fill_state() REQUIRES_ENGINE { return fill_state_; }
  void AnswerWhatIsFilled() REQUIRES_ENGINE;

  // Peers' requests. If one returns an error, the caller must fail the call with it. A fetch's
  // first call for pieces attaches it, unless `refusal` is an error. Retiring waits for attached
  // fetches.
  absl::Status Describe(ServedCall& call) const REQUIRES_ENGINE;
  absl::Status ReadStructures(ServedCall& call) const REQUIRES_ENGINE;
  absl::Status Read(ServedCall& call, const v1::ReadShards& read, const absl::Status& refusal)
      REQUIRES_ENGINE;
  absl::Status Checksum(ServedCall& call, const v1::ChecksumShards& asked, ProgressEngine& engine,
                        const absl::Status& refusal) REQUIRES_ENGINE;
  absl::Status ReadChanges(ServedCall& call, const v1::ReadChanges& asked, ProgressEngine& engine,
                           const absl::Status& refusal) REQUIRES_ENGINE;
  void Detach(uint64_t member_id, std::optional<uint64_t> fetch_id) REQUIRES_ENGINE;
  size_t CountAttached() const REQUIRES_ENGINE { return attached_.size(); }
  // The member ids of the attached fetches, each once.
  std::vector<uint64_t> ListReaders() const REQUIRES_ENGINE;

  // Retiring. StopAdmitting refuses new fetches, and Revoke also fails the attached ones.
  void StopAdmitting() REQUIRES_ENGINE { retiring_ = true; }
  void Revoke(const absl::Status& status) REQUIRES_ENGINE;
  bool retiring() const { return retiring_; }
  size_t revoked_fetches() const REQUIRES_ENGINE { return revoked_fetches_; }
  // Runs `then` once the version is retiring and no peer uses its memory, maybe at once.
  void WhenFree(ProgressEngine::Closure then) REQUIRES_ENGINE;
  // Once it is free. Its caller may keep the Publication for ever.
  void NoteRemoved() REQUIRES_ENGINE;
  bool drained() const { return drained_; }

  v1::Offer offer;
  std::atomic<uint64_t> instance_id = 0;  // From the directory; 0 until it has the offer.
  std::atomic<uint64_t> run = 0;
  MemoryOwner memory;  // The tensors that a fetch allocated.
  std::shared_ptr<SnapshotMemory> snapshot;
  std::shared_ptr<Delta> delta;  // The one that leads to this version, if any.
  std::shared_ptr<ThreadPool> delta_threads;
  uint64_t order GUARDED_BY_ENGINE = 0;  // Of being added to the table.
  // Set once newer versions have displaced this one. Its fetches may go on until then.
  std::optional<Instant> grace_deadline GUARDED_BY_ENGINE;
  std::stop_source retired;  // Request the stop without the engine lock.

 private:
  using Pieces = std::vector<std::pair<uint32_t, Box>>;  // Each with its shard's place.

  // A call that needs a replica's fetch to have come further.
  struct Waiting {
    std::shared_ptr<ServedCall> call;
    FillState::Stage stage;
    Pieces awaited;  // The last is checked first.
    ProgressEngine::Closure answer;
  };

  // Checks the pieces, and attaches the fetch.
  absl::StatusOr<Pieces> Admit(ServedCall& call, const v1::ReadShards& read,
                               const absl::Status& refusal) REQUIRES_ENGINE;
  absl::StatusOr<Payload> BytesOf(const Pieces& pieces) const;
  bool HasReached(FillState::Stage stage, uint32_t place, const Box& box) const REQUIRES_ENGINE;
  void AnswerOnceReached(Waiting waiting) REQUIRES_ENGINE;
  // Returns false if it must wait longer.
  bool TryAnswer(Waiting& waiting) REQUIRES_ENGINE;
  void SendBytes(ServedCall& call, const v1::ReadShards& read, Payload bytes) REQUIRES_ENGINE;
  void SendPatches(const std::shared_ptr<ServedCall>& call, absl::StatusOr<std::string> patches)
      REQUIRES_ENGINE;
  absl::Status CheckUnchanged(const v1::ReadShards& read) REQUIRES_ENGINE;
  void NoteIfDrained() REQUIRES_ENGINE;

  std::shared_ptr<const std::vector<LocalShard>> shards_ =
      std::make_shared<std::vector<LocalShard>>();
  std::vector<AllocationCheck> gpu_memory_;  // By shard.
  std::string manifest_;
  GpuEvents earlier_work_;
  std::vector<uint32_t> target_of_shard_;  // Rising.
  std::atomic<uint64_t> bytes_sent_ = 0;

  Structures structures_ GUARDED_BY_ENGINE;
  std::vector<std::optional<uint64_t>> samples_ GUARDED_BY_ENGINE;
  absl::Status change_ GUARDED_BY_ENGINE;
  ChecksumServer checksums_;
  PatchServer patches_;
  FillState fill_state_ GUARDED_BY_ENGINE;
  std::list<Waiting> waiting_ GUARDED_BY_ENGINE;

  std::set<std::pair<uint64_t, uint64_t>> attached_ GUARDED_BY_ENGINE;  // Member and fetch.
  CallSet calls_;
  std::atomic<bool> retiring_ = false;
  std::atomic<bool> drained_ = false;
  size_t revoked_fetches_ GUARDED_BY_ENGINE = 0;
  std::vector<ProgressEngine::Closure> when_free_ GUARDED_BY_ENGINE;
};

inline absl::Status Retired() { return absl::AbortedError("it has retired that version"); }

}  // namespace tensorferry
