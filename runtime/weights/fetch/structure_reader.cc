#include "runtime/weights/fetch/structure_reader.h"

#include <algorithm>
#include <set>

#include "absl/container/flat_hash_set.h"

namespace tensorferry {
namespace {

// After this, another source is asked too. The fetch may need nothing else of a frozen one.
constexpr Nanos kPatienceForStructure = std::chrono::seconds(1);

}  // namespace

StructureReader::StructureReader(const MemberContext& member, const v1::Edition& instance,
                                 ByChecksum known, OnFailure on_failure)
    : member_(member),
      instance_(instance),
      on_failure_(std::move(on_failure)),
      known_(std::move(known)),
      calls_(member) {
  known_[0] = {};
}

absl::StatusOr<std::optional<Structures>> StructureReader::Read(
    std::vector<const v1::Source*> usable, const WaitLimit& wait_limit) {
  unasked_ = std::move(usable);
  Nanos patience = kPatienceForStructure;
  Instant asks_again_at = Now() + patience;
  while (true) {
    if (std::optional<Structures> all = Gather()) return all;
    const bool again = Now() >= asks_again_at;
    // It doubles, or a slow link would fill with copies.
    if (again) asks_again_at = Now() + (patience *= 2);
    AskMore(again);
    if (calls_.idle()) return std::optional<Structures>();
    if (!calls_.Await({std::min(wait_limit.deadline, asks_again_at), wait_limit.cancel}) &&
        wait_limit.exhausted()) {
      return wait_limit.GaveUp(calls_.ListPeers() + " has not said what it has");
    }
  }
}

std::optional<Structures> StructureReader::Gather() const {
  std::map<uint64_t, const Structures*> by_rank;
  bool has_all = instance_.lost_layouts().empty();
  for (const v1::Source& source : instance_.sources()) {
    const v1::Offer& offer = source.offer();
    const auto found = known_.find(offer.structures());
    if (found == known_.end()) {
      has_all = has_all && offer.replica();
    } else if (offer.replica()) {
      return found->second;
    } else if (offer.structures() != 0) {
      by_rank[offer.rank()] = &found->second;
    }
  }
  if (!has_all) return std::nullopt;
  std::vector<const Structures*> distinct;
  absl::flat_hash_set<uint64_t> seen;
  for (const auto& [rank, each] : by_rank) {
    if (seen.insert(each->checksum()).second) distinct.push_back(each);
  }
  if (distinct.size() == 1) return *distinct[0];
  std::vector<std::string> all;
  for (const Structures* each : distinct)
    all.insert(all.end(), each->list().begin(), each->list().end());
  return Structures(std::move(all));
}

void StructureReader::AskMore(bool again) {
  std::set<uint64_t> asked;
  const auto ask_among = [&](bool replicas) {
    std::erase_if(unasked_, [&](const v1::Source* source) {
      const uint64_t checksum = source->offer().structures();
      if (source->offer().replica() != replicas || known_.contains(checksum) ||
          (!again && calls_by_checksum_[checksum] > 0) || !asked.insert(checksum).second)
        return false;
      Ask(*source, {});
      return true;
    });
  };
  if (instance_.lost_layouts().empty()) ask_among(/*replicas=*/false);
  if (again || calls_.idle()) ask_among(/*replicas=*/true);
}

void StructureReader::Ask(const v1::Source& source, std::vector<std::string> received) {
  v1::PeerRequest request;
  request.mutable_read_structures()->mutable_fetch()->set_offer_id(source.offer().id());
  request.mutable_read_structures()->set_first(received.size());
  ++calls_by_checksum_[source.offer().structures()];
  calls_.Add(member_.MakeCall(request), source.member(),
             [this, &source, received = std::move(received)](const PeerCall& call) mutable {
               --calls_by_checksum_[source.offer().structures()];
               absl::Status status = call.status();
               if (status.ok()) status = Take(source, std::move(received), call.answer());
               if (!status.ok()) on_failure_(source, status);
             });
}

absl::Status StructureReader::Take(const v1::Source& source, std::vector<std::string> received,
                                   const std::string& answer) {
  absl::Status malformed = absl::DataLossError("its structures are malformed");
  v1::Structures next;
  if (!next.ParseFromString(answer) || next.next().empty() ||
      next.count() > instance_.publishers()) {
    return malformed;
  }
  for (std::string& each : *next.mutable_next()) received.push_back(std::move(each));
  if (received.size() < next.count()) return Ask(source, std::move(received)), absl::OkStatus();
  const Structures all(std::move(received));
  if (all.checksum() != source.offer().structures()) return malformed;
  known_[all.checksum()] = all;
  return absl::OkStatus();
}

StructureReader::ByChecksum StructureReader::TakeKnown() {
  ByChecksum used;
  for (const v1::Source& source : instance_.sources())
    used.insert(known_.extract(source.offer().structures()));
  return used;
}

}  // namespace tensorferry
