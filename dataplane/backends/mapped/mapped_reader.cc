#include "dataplane/backends/mapped/mapped_reader.h"

#include <cstring>

#include "base/status.h"
#include "dataplane/backends/mapped/copy_threads.h"
#include "dataplane/link/link.h"
#include "dataplane/transfer/run_grant.h"

namespace tensorferry {
namespace {

// Mapping also fails for passing reasons, such as a lack of descriptors.
constexpr Nanos kRetryMappingAfter = std::chrono::seconds(10);

absl::Status DamagedGrant() { return absl::DataLossError("the grant of mapped memory is damaged"); }

}  // namespace

bool MappedReader::Accepts(const Payload& destination, LinkPath& /*path*/) {
  return destination.size() >= kMinMappedSize && link_.engine().polled_at() >= maps_from_;
}

absl::StatusOr<RemoteReader::Started> MappedReader::Read(const RemoteBytes& from,
                                                         DestinationWriter& writer, uint64_t offset,
                                                         const GrantHold& grant) {
  const Payload& destination = writer.destination();
  const std::optional<RunGrant> parsed = RunGrant::Parse(from);
  if (!parsed) return DamagedGrant();

  MappedRuns source;
  std::vector<Bytes> blocks;
  for (const std::string_view text : parsed->keys) {
    MappedKey key{};
    if (text.size() != sizeof(key)) return DamagedGrant();
    std::memcpy(&key, text.data(), sizeof(key));
    const absl::StatusOr<Mapping> mapping = MappingOf(key);
    if (!mapping.ok()) {
      maps_from_ = Now() + kRetryMappingAfter;
      writer.path().NoteCopying(WithContext("the peer's mapped memory", mapping.status()));
      return Started{};
    }
    blocks.emplace_back(static_cast<const std::byte*>(mapping->memory.get()), mapping->size);
    source.mappings.push_back(mapping->memory);
  }
  source.runs.reserve(parsed->runs.size());
  for (const RunGrant::Run& run : parsed->runs) {
    const Bytes block = blocks[run.key];
    if (run.address > block.size() || run.size > block.size() - run.address) return DamagedGrant();
    source.runs.push_back(block.subspan(run.address, run.size));
  }

  if (destination.any_gpu() != nullptr) {
    to_gpu_.Add(std::move(source), writer, offset, grant);
    return Started{from.size};
  }
  auto copy = std::make_shared<MappedCopy>(std::move(source), destination, offset, writer.gate());
  ShareCopy(copy);
  readings_[SizeClassOf(destination.size())].push_back(
      {std::move(copy), writer.shared_from_this(), grant});
  ScheduleCopy();
  return Started{from.size};
}

absl::StatusOr<MappedReader::Mapping> MappedReader::MappingOf(const MappedKey& key) {
  if (const auto known = mappings_.find(key.id); known != mappings_.end()) return known->second;
  FERRY_ASSIGN_OR_RETURN(MemoryOwner memory, MapReadOnly(key));
  return mappings_[key.id] = {std::move(memory), key.size};
}

void MappedReader::ScheduleCopy() {
  if (readings_.empty() || std::exchange(copy_scheduled_, true)) return;
  link_.engine().NextRound([this, link = link_.shared_from_this()]() REQUIRES_ENGINE {
    copy_scheduled_ = false;
    if (!readings_.empty()) CopyNextPiece();
    ScheduleCopy();
  });
}

void MappedReader::CopyNextPiece() {
  auto turn = readings_.upper_bound(last_served_class_);
  if (turn == readings_.end()) turn = readings_.begin();
  auto& [size_class, queue] = *turn;
  last_served_class_ = size_class;
  if (queue.front().copy->CopyPiece() && !queue.front().copy->finished()) return;
  Reading taken = std::move(queue.front());
  queue.pop_front();
  if (queue.empty()) readings_.erase(turn);
  Finish(std::move(taken));
}

void MappedReader::Finish(Reading reading) {
  auto has_ended = [reading = std::move(reading)]() REQUIRES_ENGINE mutable {
    if (!reading.copy->finished()) return false;
    reading.writer->NoteOutcome(reading.copy->status());
    reading.grant = nullptr;
    return true;
  };
  if (!has_ended()) link_.engine().Watch(std::move(has_ended));
}

bool MappedReader::OnFreed(FrameReader& frame) {
  std::vector<MemoryOwner> freed;
  while (frame.ok() && !frame.rest().empty()) {
    if (auto found = mappings_.extract(frame.Get<uint64_t>()))
      freed.push_back(std::move(found.mapped().memory));
  }
  Unmap(std::move(freed));
  return frame.ok();
}

// The last unmap frees the peer's pages, which is too slow for the engine lock.
void MappedReader::Unmap(std::vector<MemoryOwner> mappings) {
  if (!mappings.empty()) link_.engine().PostCallback([mappings = std::move(mappings)] {});
}

// The link's messages have been withdrawn, so their gates are closed.
void MappedReader::Close() {
  readings_.clear();
  to_gpu_.Clear();
  std::vector<MemoryOwner> all;
  for (auto& [id, mapping] : std::exchange(mappings_, {})) all.push_back(std::move(mapping.memory));
  Unmap(std::move(all));
}

}  // namespace tensorferry
