#include "runtime/weights/publication_table.h"

#include "base/limits.h"
#include "runtime/rendezvous.h"

namespace tensorferry {
namespace {

constexpr size_t kMostNamesRemembered = 16;

}  // namespace

absl::Status PublicationTable::Add(const std::shared_ptr<OfferedVersion>& version) {
  const v1::Offer& offer = version->offer;
  if (rendezvous_.draining()) return ShuttingDown();
  if (versions_->size() >= kMaxPublications) {
    return Error(absl::StatusCode::kResourceExhausted, "this worker has its limit of ",
                 kMaxPublications, " publications in the session; retire the old ones");
  }
  for (const auto& [id, other] : *versions_) {
    if (offer.replica() || other->offer.replica() || other->retiring()) continue;
    if (other->offer.name() == offer.name() && other->offer.version() == offer.version()) {
      return absl::AlreadyExistsError("this worker has published that version; retire it first");
    }
  }
  versions_->emplace(offer.id(), version);
  return absl::OkStatus();
}

std::vector<std::shared_ptr<OfferedVersion>> PublicationTable::List() const {
  std::vector<std::shared_ptr<OfferedVersion>> all;
  all.reserve(versions_->size());
  for (const auto& [id, version] : *versions_) all.push_back(version);
  return all;
}

void PublicationTable::RemoveWhenFree(const std::shared_ptr<OfferedVersion>& version) {
  version->WhenFree([versions = versions_, id = version->offer.id()] { versions->erase(id); });
}

void PublicationTable::AddFetch(const std::shared_ptr<Completion>& fetch) {
  std::erase_if(fetches_, [](const auto& earlier) { return earlier.expired(); });
  fetches_.push_back(fetch);
}

Manifests PublicationTable::KnownManifests(const std::string& name) const {
  const auto found = manifests_.find(name);
  return found == manifests_.end() ? Manifests() : found->second;
}

void PublicationTable::RememberManifests(const std::string& name, Manifests manifests) {
  if (manifests_.size() == kMostNamesRemembered && !manifests_.contains(name)) manifests_.clear();
  manifests_[name] = std::move(manifests);
}

bool PublicationTable::Serve(ServedCall& call) {
  const v1::PeerRequest& request = call.request();
  const v1::FetchName* fetch = request.has_describe_version() ? &request.describe_version()
                               : request.has_read_shards()    ? &request.read_shards().fetch()
                               : request.has_end_fetch()      ? &request.end_fetch()
                                                              : nullptr;
  if (fetch == nullptr) return false;
  const auto found = versions_->find(fetch->offer_id());
  if (found == versions_->end()) return call.Fail(Retired()), true;
  OfferedVersion& version = *found->second;
  absl::Status status;
  if (request.has_describe_version()) {
    status = version.Describe(call);
  } else if (request.has_read_shards()) {
    status = version.Read(call, request.read_shards(), rendezvous_.CheckServing());
  } else {
    call.Answer();
    version.Detach(call.caller_id(), fetch->fetch_id());
  }
  if (!status.ok()) call.Fail(status);
  return true;
}

void PublicationTable::OnCallerLost(uint64_t member_id, bool /*departed*/) {
  for (const auto& [id, version] : Versions(*versions_)) version->Detach(member_id, std::nullopt);
}

void PublicationTable::OnClosed(const absl::Status& status) {
  for (const auto& [id, version] : std::exchange(*versions_, {})) version->Revoke(Retired());
  for (const std::weak_ptr<Completion>& each : fetches_) {
    if (const std::shared_ptr<Completion> fetch = each.lock()) fetch->Interrupt(status, status);
  }
}

size_t PublicationTable::CountUnfinished() const {
  size_t count = 0;
  for (const auto& [id, version] : *versions_) count += version->CountAttached();
  for (const std::weak_ptr<Completion>& each : fetches_) {
    if (const std::shared_ptr<Completion> fetch = each.lock()) count += fetch->done() ? 0 : 1;
  }
  return count;
}

}  // namespace tensorferry
