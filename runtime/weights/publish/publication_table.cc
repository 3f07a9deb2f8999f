#include "runtime/weights/publish/publication_table.h"

#include <algorithm>

#include "base/limits.h"
#include "runtime/rendezvous/rendezvous.h"

namespace tensorferry {
namespace {

constexpr size_t kMaxNamesRemembered = 16;
constexpr ptrdiff_t kMaxSparesOfUnusedNames = 2;

}  // namespace

absl::Status PublicationTable::Add(const std::shared_ptr<OfferedVersion>& version) {
  if (rendezvous_.draining()) return ShuttingDown();
  if (versions_->size() >= kMaxPublications) {
    return Error(absl::StatusCode::kResourceExhausted, "this worker has its limit of ",
                 kMaxPublications, " publications in the session; retire the old ones");
  }
  version->order = ++last_order_;
  versions_->emplace(version->offer.id(), version);
  return absl::OkStatus();
}

std::vector<std::shared_ptr<OfferedVersion>> PublicationTable::List() const {
  std::vector<std::shared_ptr<OfferedVersion>> all;
  all.reserve(versions_->size());
  for (const auto& [id, version] : *versions_) all.push_back(version);
  return all;
}

std::vector<std::shared_ptr<OfferedVersion>> PublicationTable::ListPublished(
    const std::string& name) const {
  std::vector<std::shared_ptr<OfferedVersion>> published = List();
  std::erase_if(published, [&](const auto& each) {
    return each->offer.replica() || each->offer.name() != name;
  });
  std::ranges::sort(published, {}, &OfferedVersion::order);
  return published;
}

void PublicationTable::RemoveWhenFree(const std::shared_ptr<OfferedVersion>& version) {
  version->WhenFree([versions = versions_, spares = spares_, id = version->offer.id()] {
    const auto removed = versions->extract(id);
    if (!removed || removed.mapped()->snapshot == nullptr) return;
    const std::string& name = removed.mapped()->offer.name();
    spares->remove_if([&](const auto& spare) { return spare.first == name; });
    spares->emplace_back(name, std::move(removed.mapped()->snapshot));
    const auto is_unused = [&](const auto& spare) {
      return std::ranges::none_of(
          *versions, [&](const auto& entry) { return entry.second->offer.name() == spare.first; });
    };
    if (std::ranges::count_if(*spares, is_unused) > kMaxSparesOfUnusedNames) {
      spares->erase(std::ranges::find_if(*spares, is_unused));
    }
  });
}

std::shared_ptr<SnapshotMemory> PublicationTable::TakeSpare(const std::string& name,
                                                            const SnapshotWriter& writer) {
  auto spare = std::ranges::find(*spares_, name, &Spares::value_type::first);
  if (spare == spares_->end()) {
    spare = std::ranges::find_if(*spares_, [&](const auto& each) REQUIRES_ENGINE {
      return ListPublished(each.first).empty() && writer.Fits(*each.second);
    });
  }
  if (spare == spares_->end()) return nullptr;
  std::shared_ptr<SnapshotMemory> memory = std::move(spare->second);
  spares_->erase(spare);
  return memory;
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
  if (manifests_.size() == kMaxNamesRemembered && !manifests_.contains(name)) manifests_.clear();
  manifests_[name] = std::move(manifests);
}

bool PublicationTable::Serve(ServedCall& call) {
  const v1::PeerRequest& request = call.request();
  const v1::FetchName* fetch = request.has_describe_version() ? &request.describe_version()
                               : request.has_read_shards()    ? &request.read_shards().fetch()
                               : request.has_checksum_shards()
                                   ? &request.checksum_shards().pieces().fetch()
                               : request.has_end_fetch() ? &request.end_fetch()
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
  } else if (request.has_checksum_shards()) {
    status = version.Checksum(call, request.checksum_shards(), rendezvous_.engine(),
                              rendezvous_.CheckServing());
  } else {
    EndFetch(call, found->second);
  }
  if (!status.ok()) call.Fail(status);
  return true;
}

// Deferred, so that it follows the checks of the reads that have just ended.
void PublicationTable::EndFetch(ServedCall& call, const std::shared_ptr<OfferedVersion>& version) {
  rendezvous_.engine().Defer([call = call.shared_from_this(), version]() REQUIRES_ENGINE {
    version->change().ok() ? call->Answer() : call->Fail(version->change());
    version->Detach(call->caller_id(), call->request().end_fetch().fetch_id());
  });
}

void PublicationTable::OnCallerLost(uint64_t member_id, bool /*departed*/) {
  for (const auto& [id, version] : Versions(*versions_)) version->Detach(member_id, std::nullopt);
}

void PublicationTable::OnClosed(const absl::Status& status) {
  for (const auto& [id, version] : std::exchange(*versions_, {})) version->Revoke(Retired());
  spares_->clear();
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
