#include "runtime/weights/publish/publication_table.h"

#include <algorithm>

#include "base/limits.h"
#include "runtime/rendezvous/rendezvous.h"

namespace tensorferry {
namespace {

template <typename Versions>
bool HasName(const Versions& versions, const std::string& name) {
  return std::ranges::any_of(versions, [&](const auto& entry) {
    return !entry.second->offer.replica() && entry.second->offer.name() == name;
  });
}

const v1::FetchName* FetchOf(const v1::PeerRequest& request) {
  if (request.has_describe_version()) return &request.describe_version();
  if (request.has_read_structures()) return &request.read_structures().fetch();
  if (request.has_read_shards()) return &request.read_shards().fetch();
  if (request.has_checksum_shards()) return &request.checksum_shards().pieces().fetch();
  if (request.has_read_changes()) return &request.read_changes().pieces().fetch();
  return request.has_end_fetch() ? &request.end_fetch().fetch() : nullptr;
}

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
  version->WhenFree(
      [versions = versions_, spares = spares_, id = version->offer.id()]() REQUIRES_ENGINE {
        const auto removed = versions->extract(id);
        if (!removed) return;
        removed.mapped()->NoteRemoved();
        if (removed.mapped()->snapshot == nullptr) return;
        spares->Add(removed.mapped()->offer.name(), std::move(removed.mapped()->snapshot),
                    [&](const std::string& name) { return HasName(*versions, name); });
      });
}

std::shared_ptr<SnapshotMemory> PublicationTable::TakeSpare(const std::string& name,
                                                            const SnapshotWriter& writer,
                                                            bool spare_newest) {
  return spares_->Take(name, writer, spare_newest,
                       [this](const std::string& other) { return HasName(*versions_, other); });
}

void PublicationTable::AddFetch(const std::shared_ptr<Completion>& fetch) {
  std::erase_if(fetches_, [](const auto& earlier) { return earlier.expired(); });
  fetches_.push_back(fetch);
}

Descriptions PublicationTable::KnownDescriptions(const std::string& name) {
  const Descriptions* found = descriptions_.Find(name);
  return found == nullptr ? Descriptions() : *found;
}

void PublicationTable::RememberDescriptions(const std::string& name, Descriptions descriptions) {
  descriptions_.Set(name, std::move(descriptions));
}

std::shared_ptr<FetchedMemory> PublicationTable::FetchedMemoryOf(const std::string& name) {
  if (const auto* found = fetched_memory_.Find(name)) return *found;
  auto memory = std::make_shared<FetchedMemory>();
  fetched_memory_.Set(name, memory);
  return memory;
}

bool PublicationTable::Serve(ServedCall& call) {
  const v1::PeerRequest& request = call.request();
  const v1::FetchName* fetch = FetchOf(request);
  if (fetch == nullptr) return false;
  const auto found = versions_->find(fetch->offer_id());
  if (found == versions_->end()) return call.Fail(Retired()), true;
  OfferedVersion& version = *found->second;
  absl::Status status;
  if (request.has_describe_version()) {
    status = version.Describe(call);
  } else if (request.has_read_structures()) {
    status = version.ReadStructures(call);
  } else if (request.has_read_shards()) {
    status = version.Read(call, request.read_shards(), rendezvous_.CheckServing());
  } else if (request.has_checksum_shards()) {
    status = version.Checksum(call, request.checksum_shards(), rendezvous_.engine(),
                              rendezvous_.CheckServing());
  } else if (request.has_read_changes()) {
    status = version.ReadChanges(call, request.read_changes(), rendezvous_.engine(),
                                 rendezvous_.CheckServing());
  } else {
    EndFetch(call, found->second);
  }
  if (!status.ok()) call.Fail(status);
  return true;
}

// Deferred, so that it follows the checks of the reads that have just ended.
void PublicationTable::EndFetch(ServedCall& call, const std::shared_ptr<OfferedVersion>& version) {
  if (call.request().end_fetch().wants_changes() && version->snapshot != nullptr)
    spares_->NoteDeltasWanted(version->offer.name());
  rendezvous_.engine().Defer([call = call.shared_from_this(), version]() REQUIRES_ENGINE {
    version->change().ok() ? call->Answer() : call->Fail(version->change());
    const v1::EndFetch& end = call->request().end_fetch();
    if (!end.goes_on()) version->Detach(call->caller_id(), end.fetch().fetch_id());
  });
}

void PublicationTable::OnCallerLost(uint64_t member_id, bool /*departed*/) {
  for (const auto& [id, version] : Versions(*versions_)) version->Detach(member_id, std::nullopt);
}

void PublicationTable::OnClosed(const absl::Status& status) {
  for (const auto& [id, version] : std::exchange(*versions_, {})) {
    version->Revoke(Retired());
    version->WhenFree([version = version]() REQUIRES_ENGINE { version->NoteRemoved(); });
  }
  spares_->Clear();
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
