#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <optional>
#include <set>
#include <stop_token>
#include <string>
#include <vector>

#include "dataplane/wire/payload.h"
#include "proto/directory.pb.h"
#include "runtime/calls/served_call.h"
#include "runtime/weights/publish/checksum_server.h"
#include "runtime/weights/publish/snapshot.h"

namespace tensorferry {

// The owner's end of a publication: a publisher's, or a replica that a fetch is filling or has
// filled. Used under the engine's lock.
class OfferedVersion : public std::enable_shared_from_this<OfferedVersion> {
 public:
  // These need no lock, and once it is in a table, what the first two set stays.
  absl::Status SetShards(std::vector<LocalShard> shards, GpuEvents earlier_work);
  // Each shard is missing until the target that `target_of_shard` gives for it has been filled.
  void AwaitFilling(std::vector<uint32_t> target_of_shard);
  // For borrowed memory. The first needs no lock. From the second on, a read of a shard whose
  // samples have changed fails. Only host memory is sampled.
  std::vector<std::optional<uint64_t>> TakeSamples() const;
  void Watch(std::vector<std::optional<uint64_t>> samples) { samples_ = std::move(samples); }
  bool watched() const { return !samples_.empty(); }
  absl::Status CheckUnchanged(uint32_t place);
  // Not OK once it has found a change.
  const absl::Status& change() const { return change_; }
  const std::vector<LocalShard>& shards() const { return shards_; }
  uint64_t bytes_sent() const { return bytes_sent_; }

  // For the fetch that fills it.
  void NoteFilled(uint32_t target, const Box& box);
  void AnswerWhatIsFilled();

  // For peers. After an error the call is still to be failed. A fetch is attached by its first
  // read or checksum, and from then on has until the end of a retirement.
  absl::Status Describe(ServedCall& call) const;
  absl::Status Read(ServedCall& call, const v1::ReadShards& read, const absl::Status& refusal);
  absl::Status Checksum(ServedCall& call, const v1::ChecksumShards& asked, ProgressEngine& engine,
                        const absl::Status& refusal);
  void Detach(uint64_t member_id, std::optional<uint64_t> fetch_id);
  size_t CountAttached() const { return attached_.size(); }

  // Retiring. The first refuses new fetches, and the second fails the others.
  void StopAdmitting();
  void Revoke(const absl::Status& status);
  bool retiring() const { return retiring_; }
  size_t revoked_fetches() const { return revoked_fetches_; }
  // Runs `then` once it has stopped admitting and no peer uses its memory, maybe at once.
  void WhenFree(ProgressEngine::Closure then);

  v1::Offer offer;  // Its edition is the directory's to give.
  std::atomic<uint64_t> instance_id = 0;
  std::atomic<uint64_t> run = 0;
  std::shared_ptr<void> memory;  // Owns what a fetch allocated.
  std::shared_ptr<SnapshotMemory> snapshot;
  uint64_t order = 0;  // In its table.
  // Set once newer versions have displaced it: until when its fetches may surely go on.
  std::optional<Instant> grace_deadline;
  std::stop_source retired;  // Request it without the lock.

 private:
  struct Reading {
    ChecksumServer::Request request;
    ProgressEngine* checksums_on = nullptr;         // Null if the bytes themselves are wanted.
    std::vector<std::pair<uint32_t, Box>> awaited;  // By target; the last is checked first.
  };

  absl::Status Select(const v1::ReadShards& read, Reading& reading);
  // Whether it needs no more waiting.
  bool TryAnswer(Reading& reading);
  absl::Status CheckUnchanged(const v1::ReadShards& read);
  // Attaches its fetch.
  absl::Status Admit(ServedCall& call, const v1::ReadShards& read, const absl::Status& refusal,
                     Reading& reading);
  void NoteIfDrained();

  std::vector<LocalShard> shards_;
  std::string manifest_;
  GpuEvents earlier_work_;
  std::atomic<uint64_t> bytes_sent_ = 0;

  std::vector<std::optional<uint64_t>> samples_;
  absl::Status change_;
  ChecksumServer checksums_;
  std::vector<uint32_t> target_of_shard_;
  std::vector<std::vector<Box>> missing_;  // By target.
  std::list<Reading> waiting_;

  std::set<std::pair<uint64_t, uint64_t>> attached_;  // Member and fetch.
  CallSet calls_;
  std::atomic<bool> retiring_ = false;
  size_t revoked_fetches_ = 0;
  std::vector<ProgressEngine::Closure> when_free_;
};

absl::Status Retired();

}  // namespace tensorferry
