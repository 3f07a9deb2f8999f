#include "control/worker/directory_client.h"

#include <algorithm>

#include "base/status.h"

namespace tensorferry {
namespace {

constexpr Nanos kFlushTimeout = std::chrono::seconds(2);
constexpr int kReceiptsKept = 64;
constexpr size_t kMaxInHeartbeat = 4 << 20;

v1::Receipt& AddReceipt(google::protobuf::RepeatedPtrField<v1::Receipt>& receipts) {
  if (receipts.size() == kReceiptsKept) receipts.erase(receipts.begin());
  return *receipts.Add();
}

}  // namespace

bool DirectoryClient::Member::NotePublished(const std::string& name, int64_t version) {
  const int64_t* known = highest_published.Find(name);
  const std::optional<int64_t> highest = known != nullptr ? *known : highest_forgotten;
  highest_forgotten = std::max(
      highest_forgotten, highest_published.Set(name, std::max(highest.value_or(version), version)));
  return version <= highest;
}

uint64_t DirectoryClient::Member::ReportedRun(const std::string& name) {
  const uint64_t* run = reported_runs.Find(name);
  return run != nullptr ? *run : 0;
}

v1::Holdings& DirectoryClient::Change(uint64_t member_id) {
  v1::Holdings& holdings = members_[member_id].holdings;
  holdings.set_member_id(member_id);
  holdings.set_sequence(++last_sequence_);
  return holdings;
}

v1::Offer* DirectoryClient::FindOffer(uint64_t member_id, uint64_t offer_id) {
  const auto member = members_.find(member_id);
  if (member == members_.end()) return nullptr;
  for (v1::Offer& offer : *member->second.holdings.mutable_offers()) {
    if (offer.id() == offer_id) return &offer;
  }
  return nullptr;
}

absl::StatusOr<v1::Placement> DirectoryClient::Offer(uint64_t member_id, v1::Offer offer,
                                                     const WaitLimit& wait_limit) {
  const uint64_t offer_id = offer.id();
  {
    const MutexLock lock(mutex_);
    if (!offer.replica())
      offer.set_reused(members_[member_id].NotePublished(offer.name(), offer.version()));
    *Change(member_id).add_offers() = std::move(offer);
    members_[member_id].unplaced[offer_id] = last_sequence_;
  }
  const auto place = [&]() -> absl::StatusOr<v1::Placement> {
    FERRY_ASSIGN_OR_RETURN(const v1::AdvertiseResponse response, Advertise(member_id, wait_limit));
    const MutexLock lock(mutex_);
    for (const v1::Placement& each : response.placements()) {
      v1::Offer* placed = each.offer_id() == offer_id ? FindOffer(member_id, offer_id) : nullptr;
      if (placed == nullptr) continue;
      if (!each.refusal().empty()) return each;
      placed->set_edition(each.edition());
      placed->set_rank(each.rank());
      *placed->mutable_stamp() = each.stamp();
      members_[member_id].unplaced.erase(offer_id);
      return each;
    }
    return absl::AbortedError("it was retired meanwhile");
  }();
  if (!place.ok() || !place->refusal().empty()) NoteRetired(member_id, offer_id);
  return place;
}

absl::StatusOr<v1::AdvertiseResponse> DirectoryClient::Advertise(uint64_t member_id,
                                                                 const WaitLimit& wait_limit) {
  v1::AdvertiseRequest request;
  *request.mutable_caller() = caller_;
  {
    const MutexLock lock(mutex_);
    const auto member = members_.find(member_id);
    if (member == members_.end()) return absl::AbortedError("this worker has left the session");
    *request.mutable_holdings() = member->second.holdings;
  }
  absl::StatusOr<v1::AdvertiseResponse> response = master_.Call(request, wait_limit);
  if (response.ok()) NoteConfirmed(request.holdings());
  return response;
}

void DirectoryClient::Flush(uint64_t member_id, const std::stop_token& cancel) {
  {
    const MutexLock lock(mutex_);
    const auto found = members_.find(member_id);
    if (found == members_.end() || found->second.confirmed == found->second.holdings.sequence())
      return;
  }
  Advertise(member_id, {Now() + kFlushTimeout, cancel}).IgnoreError();
}

absl::StatusOr<v1::Edition> DirectoryClient::Find(v1::FindVersionRequest request,
                                                  const WaitLimit& wait_limit) {
  *request.mutable_caller() = caller_;
  FERRY_ASSIGN_OR_RETURN(v1::FindVersionResponse response,
                         master_.Call(request, UntilMasterExplains(wait_limit)));
  return std::move(*response.mutable_edition());
}

absl::StatusOr<int64_t> DirectoryClient::WaitVersion(uint64_t member_id, const std::string& name,
                                                     std::optional<int64_t> after,
                                                     const WaitLimit& wait_limit) {
  v1::FindVersionRequest request;
  request.set_member_id(member_id);
  request.set_name(name);
  if (after) request.set_after(*after);
  {
    const MutexLock lock(mutex_);
    if (const auto found = members_.find(member_id); found != members_.end()) {
      uint64_t known = found->second.ReportedRun(name);
      // A caller that waits for what follows a version that it fetched knows that one's run.
      for (const v1::Receipt& fetched : found->second.holdings.fetched()) {
        if (fetched.name() == name && (after <= fetched.version() || !fetched.stamp().restarted()))
          known = std::max(known, fetched.stamp().run());
      }
      request.set_known_run(known);
    }
  }
  FERRY_ASSIGN_OR_RETURN(const v1::Edition edition, Find(std::move(request), wait_limit));
  const MutexLock lock(mutex_);
  Member& member = members_[member_id];
  member.reported_runs.Set(name, std::max(member.ReportedRun(name), edition.stamp().run()));
  return edition.version();
}

absl::Status DirectoryClient::AwaitFetched(v1::AwaitFetchedRequest request,
                                           const WaitLimit& wait_limit) {
  *request.mutable_caller() = caller_;
  return master_.Call(request, UntilMasterExplains(wait_limit)).status();
}

void DirectoryClient::NoteRetired(uint64_t member_id, uint64_t offer_id) {
  const MutexLock lock(mutex_);
  const v1::Offer* retired = FindOffer(member_id, offer_id);
  if (retired == nullptr) return;
  v1::Holdings& holdings = Change(member_id);
  members_[member_id].unplaced.erase(offer_id);
  if (!retired->replica() && retired->edition() != 0) {
    v1::Receipt& receipt = AddReceipt(*holdings.mutable_retired());
    receipt.set_name(retired->name());
    receipt.set_version(retired->version());
    receipt.set_edition(retired->edition());
    receipt.set_publishers(retired->publishers());
    *receipt.mutable_stamp() = retired->stamp();
  }
  auto& offers = *holdings.mutable_offers();
  offers.erase(std::find_if(offers.begin(), offers.end(),
                            [&](const v1::Offer& offer) { return offer.id() == offer_id; }));
}

void DirectoryClient::NoteFetched(uint64_t member_id, const v1::Receipt& receipt,
                                  uint64_t replica_id) {
  const MutexLock lock(mutex_);
  AddReceipt(*Change(member_id).mutable_fetched()) = receipt;
  if (v1::Offer* replica = FindOffer(member_id, replica_id)) replica->set_filling(false);
}

void DirectoryClient::Forget(uint64_t member_id) {
  const MutexLock lock(mutex_);
  members_.erase(member_id);
}

void DirectoryClient::AddUnconfirmed(v1::HeartbeatRequest& heartbeat) {
  const MutexLock lock(mutex_);
  for (const auto& [id, member] : members_) {
    // A restarted master must learn everyone's old offers before it places a new one. So a
    // heartbeat carries the holdings from before any offer that is still unplaced.
    uint64_t sequence = member.holdings.sequence();
    for (const auto& [offer_id, first] : member.unplaced) sequence = std::min(sequence, first - 1);
    if (member.confirmed >= sequence) continue;
    v1::Holdings& holdings = *heartbeat.add_holdings() = member.holdings;
    holdings.set_sequence(sequence);
    auto& offers = *holdings.mutable_offers();
    offers.erase(std::remove_if(offers.begin(), offers.end(),
                                [](const v1::Offer& offer) { return offer.rank() == 0; }),
                 offers.end());
    if (heartbeat.ByteSizeLong() > kMaxInHeartbeat) return;
  }
}

void DirectoryClient::NoteConfirmed(const v1::Holdings& holdings) {
  const MutexLock lock(mutex_);
  const auto found = members_.find(holdings.member_id());
  if (found == members_.end()) return;
  found->second.confirmed = std::max(found->second.confirmed, holdings.sequence());
}

void DirectoryClient::OnRegistered() {
  const MutexLock lock(mutex_);
  for (auto& [id, member] : members_) {
    Change(id);
    member.confirmed = 0;
  }
}

}  // namespace tensorferry
