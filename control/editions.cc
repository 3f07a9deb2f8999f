#include "control/editions.h"

#include <algorithm>

#include "base/status.h"
#include "base/system.h"
#include "base/text.h"

namespace tensorferry {
namespace {

constexpr ptrdiff_t kGoneEditionsRemembered = 64;

template <typename List>
auto WithId(List& editions, uint64_t id) {
  return std::find_if(editions.begin(), editions.end(),
                      [id](const auto& each) { return each.id == id; });
}

}  // namespace

// Where it is in doubt, an offer begins a new edition: a fetch may then wait in vain, but never
// mixes shards from before and after a restart.
bool Editions::Edition::Admits(const SessionRecord::Seat& owner, const v1::Offer& offer) const {
  return version == offer.version() && !sealed() && !layouts.contains(owner.id()) &&
         owner.stored.member().joined_version() <= first_loss_at && !(restored && offer.reused());
}

std::set<uint64_t> Editions::Edition::LostLayouts() const {
  std::set<uint64_t> lost;
  for (const auto& [member, layout] : layouts) lost.insert(layout);
  for (const auto& [offer_id, source] : sources) {
    if (!source.offer().replica()) lost.erase(source.offer().layout());
  }
  if (!sealed()) lost.insert(0);  // Lost before this master started.
  return lost;
}

bool Editions::Edition::Usable() const {
  const auto is_replica = [](const auto& entry) { return entry.second.offer().replica(); };
  if (!sealed() && !restored) return false;
  return std::any_of(sources.begin(), sources.end(), is_replica) ||
         (sealed() && !sources.empty() && LostLayouts().empty());
}

v1::Edition Editions::Edition::Describe() const {
  v1::Edition described;
  described.set_id(id);
  described.set_version(version);
  described.set_publishers(publishers);
  described.set_meta(meta);
  described.set_loss(loss);
  for (const auto& [offer_id, source] : sources) *described.add_sources() = source;
  for (uint64_t layout : LostLayouts()) described.add_lost_layouts(layout);
  return described;
}

std::list<Editions::Edition>::iterator Editions::Place(const SessionRecord::Seat& owner,
                                                       const v1::Offer& offer) {
  const bool known = offer.edition() != 0;
  const auto found = known ? WithId(editions_, offer.edition())
                           : std::find_if(editions_.begin(), editions_.end(), [&](const auto& old) {
                               return old.Admits(owner, offer);
                             });
  if (found != editions_.end()) return found;
  return editions_.insert(editions_.end(), {known ? offer.edition() : RandomId(), offer.version(),
                                            offer.publishers(), /*restored=*/known});
}

v1::Placement Editions::Add(const SessionRecord::Seat& owner, const v1::Offer& offer) {
  v1::Placement place;
  place.set_offer_id(offer.id());
  // Nobody could tell whether a latecomer's shards go with its first offer or with this one.
  const auto abandoned = [&](const Edition& old) {
    return old.version == offer.version() && !old.sealed() && !old.restored &&
           old.layouts.contains(owner.id());
  };
  if (offer.edition() == 0 && std::any_of(editions_.begin(), editions_.end(), abandoned)) {
    place.set_refusal(
        "this worker retired that version before all its publishers had published it; use a new "
        "version number");
    return place;
  }
  Edition& edition = *Place(owner, offer);
  if (offer.publishers() != edition.publishers) {
    place.set_refusal(absl::StrCat("another worker has published it with publishers=",
                                   edition.publishers, ", not ", offer.publishers()));
    return place;
  }
  place.set_edition(edition.id);
  place.set_rank(offer.rank() != 0 ? offer.rank() : edition.last_rank + 1);
  edition.last_rank = std::max(edition.last_rank, place.rank());
  if (edition.meta.empty()) edition.meta = offer.meta();
  if (!offer.replica()) edition.layouts[owner.id()] = offer.layout();
  if (edition.sealed()) highest_sealed_ = std::max(highest_sealed_, std::optional(edition.version));

  v1::Source& source = edition.sources[offer.id()];
  source.set_member(owner.name());
  source.set_member_id(owner.id());
  v1::Offer& listed = *source.mutable_offer() = offer;
  listed.clear_name();
  listed.clear_meta();
  listed.set_rank(place.rank());
  return place;
}

void Editions::MarkFilled(const v1::Placement& place) {
  const auto edition = WithId(editions_, place.edition());
  if (edition == editions_.end()) return;
  const auto source = edition->sources.find(place.offer_id());
  if (source != edition->sources.end()) source->second.mutable_offer()->set_filling(false);
}

void Editions::Remove(const v1::Placement& place, const std::string& how,
                      uint64_t session_version) {
  const auto edition = WithId(editions_, place.edition());
  if (edition == editions_.end()) return;
  const auto source = edition->sources.extract(place.offer_id());
  if (source && !source.mapped().offer().replica()) {
    edition->loss = absl::StrCat(source.mapped().member(), " ", how);
    edition->first_loss_at = std::min(edition->first_loss_at, session_version);
  }
  const auto gone = [](const Edition& each) { return each.sources.empty(); };
  if (gone(*edition)) edition->readers.clear();
  if (std::count_if(editions_.begin(), editions_.end(), gone) > kGoneEditionsRemembered) {
    editions_.erase(std::find_if(editions_.begin(), editions_.end(), gone));
  }
}

void Editions::CountFetch(const v1::Receipt& receipt, const std::string& reader) {
  // Readers take a version's newest edition, and those who published it before wait for them too.
  for (auto edition = WithId(editions_, receipt.edition()); edition != editions_.end(); --edition) {
    if (edition->version == receipt.version() && !edition->sources.empty()) {
      edition->readers.insert(reader);
    }
    if (edition == editions_.begin()) break;
  }
}

const std::set<std::string>& Editions::ReadersOf(uint64_t edition) const {
  static const auto* const nobody = new std::set<std::string>;
  const auto found = WithId(editions_, edition);
  return found == editions_.end() ? *nobody : found->readers;
}

std::optional<absl::StatusOr<v1::Edition>> Editions::Find(
    const v1::FindVersionRequest& request) const {
  if (request.has_version()) return FindExactly(request.version());
  if (request.has_edition()) {
    const auto found = WithId(editions_, request.edition());
    if (found != editions_.end()) return found->Describe();
    return absl::AbortedError("nobody has that version any longer");
  }
  const Edition* newest =
      Newest(request.has_after() ? std::optional(request.after()) : std::nullopt);
  if (newest == nullptr) return std::nullopt;
  return newest->Describe();
}

const Editions::Edition* Editions::Newest(std::optional<int64_t> after) const {
  const Edition* newest = nullptr;
  for (const Edition& edition : editions_) {
    if (edition.version <= after || (newest != nullptr && edition.version < newest->version))
      continue;
    if (edition.Usable()) newest = &edition;
  }
  return newest;
}

std::optional<absl::StatusOr<v1::Edition>> Editions::FindExactly(int64_t version) const {
  const Edition* gone = nullptr;
  bool coming = false;
  for (auto edition = editions_.rbegin(); edition != editions_.rend(); ++edition) {
    if (edition->version != version) continue;
    if (edition->Usable()) return edition->Describe();
    coming |= edition->loss.empty() && !edition->sources.empty();
    if (gone == nullptr) gone = &*edition;
  }
  if (coming) return std::nullopt;
  if (gone != nullptr) {
    return Error(absl::StatusCode::kAborted, "that version is gone: ",
                 gone->loss.empty() ? "all who had it have retired it" : gone->loss);
  }
  if (highest_sealed_ <= version) return std::nullopt;
  return Error(absl::StatusCode::kNotFound, "that version was skipped, or retired long ago; ",
               "version ", *highest_sealed_, " has been published");
}

std::string Editions::DescribeWait(const v1::FindVersionRequest& request) const {
  for (auto edition = editions_.rbegin(); edition != editions_.rend(); ++edition) {
    const bool wanted = request.has_version()
                            ? edition->version == request.version()
                            : !request.has_after() || edition->version > request.after();
    if (!wanted || edition->sealed() || edition->sources.empty()) continue;
    std::vector<std::string> names;
    for (const auto& [id, source] : edition->sources) names.push_back(source.member());
    std::sort(names.begin(), names.end());
    const bool split = std::any_of(std::next(edition), editions_.rend(), [&](const Edition& old) {
      return old.version == edition->version && !old.sealed() && !old.sources.empty();
    });
    return absl::StrCat(
        "version ", edition->version, " has ", names.size(), " of its ", edition->publishers,
        " publishers: ", ListNames(names),
        split
            ? "; others published it before one of them went, so all must use a new version number"
            : "");
  }
  if (editions_.empty()) return "nothing has been published under that name";
  return absl::StrCat("the last to be published was version ", editions_.back().version,
                      editions_.back().Usable() ? "" : ", which is gone");
}

}  // namespace tensorferry
