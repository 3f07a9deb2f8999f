#include "control/directory/version_instances.h"

#include <algorithm>
#include <utility>

#include "base/limits.h"
#include "base/status.h"
#include "base/system.h"
#include "base/text.h"
#include "control/monitoring/oldest.h"

namespace tensorferry {
namespace {

constexpr ptrdiff_t kMaxGoneInstances = 64;

template <typename List>
auto WithId(List& instances, uint64_t id) {
  return std::ranges::find_if(instances, [id](const auto& each) { return each.id == id; });
}

// Each change raises the session's version by one, so any but these joins may have been a
// departure.
bool MayHaveLostMemberSince(const SessionRecord& session, uint64_t version) {
  const auto joined_since = [version](const auto& member) {
    return member.second.joined_version() > version;
  };
  return session.version() > version + std::ranges::count_if(session.members(), joined_since);
}

}  // namespace

const v1::Source* VersionInstances::Instance::Holder(std::optional<uint64_t> member_id) const {
  for (const auto& [offer_id, source] : sources) {
    if (!source.offer().replica() && member_id.value_or(source.member_id()) == source.member_id())
      return &source;
  }
  return nullptr;
}

bool VersionInstances::Instance::Intact() const {
  return closed_at == UINT64_MAX && Holder() != nullptr && (complete() || !restored);
}

// When in doubt, an offer begins a new instance. A fetch may then wait in vain, but never mixes
// shards from before and after a restart.
bool VersionInstances::Instance::Admits(const SessionRecord::Member& owner,
                                        const v1::Offer& offer) const {
  return version == offer.version() && !complete() && !layouts.contains(owner.id()) &&
         owner.joined_version() <= closed_at &&
         !(restored && (offer.reused() || Holder() == nullptr));
}

std::set<uint64_t> VersionInstances::Instance::LostLayouts() const {
  std::set<uint64_t> lost;
  for (const auto& [member, layout] : layouts) lost.insert(layout);
  for (const auto& [offer_id, source] : sources) {
    if (!source.offer().replica()) lost.erase(source.offer().layout());
  }
  if (!complete()) lost.insert(0);  // Lost before this master started.
  return lost;
}

bool VersionInstances::Instance::Usable() const {
  const auto is_replica = [](const auto& entry) { return entry.second.offer().replica(); };
  if (!complete() && !restored) return false;
  return std::ranges::any_of(sources, is_replica) ||
         (complete() && !sources.empty() && LostLayouts().empty());
}

v1::Stamp VersionInstances::StampOf(const Instance& instance) const {
  v1::Stamp stamp;
  stamp.set_run(instance.run);
  stamp.set_serial(instance.serial);
  stamp.set_begun_at(instance.begun_at);
  if (instance.run != run_.id) return stamp;
  stamp.set_restarted(run_.restarted);
  stamp.set_run_publishers(run_.publishers);
  if (run_.highest) stamp.set_highest(*run_.highest);
  return stamp;
}

v1::Edition VersionInstances::Describe(const Instance& instance) const {
  v1::Edition described;
  described.set_id(instance.id);
  described.set_version(instance.version);
  described.set_publishers(instance.publishers);
  described.set_meta(instance.meta);
  described.set_loss(instance.loss);
  *described.mutable_stamp() = StampOf(instance);
  for (const auto& [offer_id, source] : instance.sources) *described.add_sources() = source;
  for (uint64_t layout : instance.LostLayouts()) described.add_lost_layouts(layout);
  return described;
}

// Workers come back to a restarted master in any order, and the result must not depend on it.
VersionInstances::Instance& VersionInstances::Recall(uint64_t id, int64_t version,
                                                     uint32_t publishers, const v1::Stamp& stamp,
                                                     std::optional<uint64_t> publisher) {
  if (stamp.run() > run_.id) run_ = {stamp.run()};
  if (stamp.run() == run_.id) {
    run_.restarted |= stamp.restarted();
    run_.Reach(version);
    if (stamp.has_highest()) run_.Reach(stamp.highest());
    if (publisher) run_.present.insert(*publisher);
    run_.publishers = std::max({run_.publishers, stamp.run_publishers(), run_.present.size()});
  }
  last_serial_ = std::max(last_serial_, stamp.serial());
  auto instance = WithId(instances_, id);
  if (instance == instances_.end()) {
    const auto is_later = [&](const Instance& other) { return other.serial > stamp.serial(); };
    instance = instances_.insert(std::ranges::find_if(instances_, is_later),
                                 {id, version, publishers, stamp.run(), stamp.serial(),
                                  stamp.begun_at(), /*restored=*/true});
  }
  instance->run = std::max(instance->run, stamp.run());
  return *instance;
}

void VersionInstances::RecallFetched(const v1::Receipt& receipt) {
  Recall(receipt.edition(), receipt.version(), receipt.publishers(), receipt.stamp(), {});
}

void VersionInstances::RecallRetired(const v1::Receipt& receipt,
                                     const SessionRecord::Member& publisher) {
  Recall(receipt.edition(), receipt.version(), receipt.publishers(), receipt.stamp(),
         publisher.id())
      .loss = absl::StrCat(publisher.name(), " retired it");
}

const VersionInstances::Instance* VersionInstances::Current(int64_t version) const {
  const auto found = std::find_if(
      instances_.rbegin(), instances_.rend(),
      [&](const Instance& each) { return each.run == run_.id && each.version == version; });
  return found == instances_.rend() ? nullptr : &*found;
}

absl::Status VersionInstances::CheckRepeat(const SessionRecord::Member& owner,
                                           int64_t version) const {
  for (const Instance& old : instances_) {
    if (old.run != run_.id || old.version != version) continue;
    if (old.Holder(owner.id()) != nullptr) {
      return absl::AlreadyExistsError("this worker has published that version; retire it first");
    }
    // Nobody could tell whether a latecomer's shards go with its first offer or with this one.
    if (!old.complete() && old.layouts.contains(owner.id()) && !old.restored) {
      return Invalid(
          "this worker retired that version before all its publishers had published it; use a new "
          "version number");
    }
  }
  const Instance* current = Current(version);
  const v1::Source* holder =
      current != nullptr && current->complete() ? current->Holder() : nullptr;
  if (holder == nullptr || current->layouts.contains(owner.id())) return absl::OkStatus();
  return Error(absl::StatusCode::kAlreadyExists, holder->member(),
               " holds that version, which is complete with publishers=", current->publishers,
               "; if more workers each publish a part of it, they must all give their number");
}

absl::StatusOr<VersionInstances::Instance*> VersionInstances::Place(
    const SessionRecord& session, const SessionRecord::Member& owner, const v1::Offer& offer) {
  const int64_t version = offer.version();
  bool lost_publisher = run_.lost_publisher();
  Instance* admitting = nullptr;
  Instance* rolled_back = nullptr;
  for (Instance& old : instances_) {
    if (old.run != run_.id || old.version != version || old.complete()) continue;
    // This master may have missed the departure of the publisher that `owner` replaces.
    if (old.restored && owner.joined_version() > old.begun_at &&
        MayHaveLostMemberSince(session, old.begun_at)) {
      old.closed_at = std::min(old.closed_at, old.begun_at);
      lost_publisher = true;
    }
    if (admitting == nullptr && old.Admits(owner, offer)) admitting = &old;
    if (old.repeated && old.loss.empty() && !old.layouts.contains(owner.id())) rolled_back = &old;
  }

  const Instance* current = Current(version);
  // A surviving publisher that repeats a number has rolled back. A publisher that is new to the
  // version must not displace an intact one.
  const bool repeats = current != nullptr && current->layouts.contains(owner.id());
  const bool goes_back = version <= run_.highest && (current == nullptr || !current->Intact());
  const bool restarts = admitting == nullptr && lost_publisher && (repeats || goes_back);
  if (restarts || run_.id == 0) run_ = {std::max(session.version(), run_.id + 1), restarts};
  // Survivors may have gone back to that number before the master knew of the departure.
  if (restarts && rolled_back != nullptr) {
    admitting = rolled_back;
    admitting->run = run_.id;
    admitting->closed_at = UINT64_MAX;
    for (const auto& [member_id, layout] : admitting->layouts) run_.Add(member_id);
  }
  FERRY_RETURN_IF_ERROR(CheckRepeat(owner, version));
  if (admitting != nullptr) return admitting;
  instances_.push_back({RandomId(), version, offer.publishers(), run_.id, ++last_serial_,
                        session.version(), /*restored=*/false,
                        /*repeated=*/version <= run_.highest});
  return &instances_.back();
}

v1::Placement VersionInstances::Add(const SessionRecord& session,
                                    const SessionRecord::Member& owner, const v1::Offer& offer) {
  v1::Placement place;
  place.set_offer_id(offer.id());
  absl::StatusOr<Instance*> placed =
      offer.edition() == 0
          ? Place(session, owner, offer)
          : &Recall(offer.edition(), offer.version(), offer.publishers(), offer.stamp(),
                    offer.replica() ? std::nullopt : std::optional(owner.id()));
  if (placed.ok() && offer.publishers() != (*placed)->publishers) {
    placed = Invalid("another worker has published it with publishers=", (*placed)->publishers,
                     ", not ", offer.publishers());
  }
  if (!placed.ok()) {
    place.set_refusal(std::string(placed.status().message()));
    place.set_refusal_code(static_cast<int>(placed.status().code()));
    const Instance* current = Current(offer.version());
    if (absl::IsAlreadyExists(placed.status()) && current != nullptr &&
        current->Holder() != nullptr && current->Holder(owner.id()) == nullptr) {
      place.set_holder(current->Holder()->member());
    }
    return place;
  }
  Instance& instance = **placed;
  place.set_edition(instance.id);
  place.set_rank(offer.rank() != 0 ? offer.rank() : instance.last_rank + 1);
  instance.last_rank = std::max(instance.last_rank, place.rank());
  if (instance.meta.empty()) instance.meta = offer.meta();
  if (!offer.replica()) instance.layouts[owner.id()] = offer.layout();
  if (offer.edition() == 0) run_.Add(owner.id());
  if (instance.run == run_.id && instance.complete()) run_.Reach(instance.version);
  *place.mutable_stamp() = StampOf(instance);

  v1::Source& source = instance.sources[offer.id()];
  source.set_member(owner.name());
  source.set_member_id(owner.id());
  v1::Offer& listed = *source.mutable_offer() = offer;
  listed.clear_name();
  listed.clear_meta();
  listed.clear_stamp();
  listed.set_rank(place.rank());
  return place;
}

void VersionInstances::MarkFilled(const v1::Placement& place) {
  const auto instance = WithId(instances_, place.edition());
  if (instance == instances_.end()) return;
  const auto source = instance->sources.find(place.offer_id());
  if (source != instance->sources.end()) source->second.mutable_offer()->set_filling(false);
}

void VersionInstances::Remove(const v1::Placement& place, const std::string& how,
                              uint64_t session_version) {
  const auto instance = WithId(instances_, place.edition());
  if (instance == instances_.end()) return;
  const auto source = instance->sources.extract(place.offer_id());
  if (source && !source.mapped().offer().replica()) {
    instance->loss = absl::StrCat(source.mapped().member(), " ", how);
    instance->closed_at = std::min(instance->closed_at, session_version);
  }
  if (instance->sources.empty()) instance->readers.clear();
  ForgetOldest();
}

void VersionInstances::OnDeparture(uint64_t member_id, const std::string& how,
                                   uint64_t session_version) {
  const bool in_run = run_.present.erase(member_id) > 0;
  for (Instance& instance : instances_) {
    if (const v1::Source* held = instance.Holder(member_id)) {
      instance.loss = absl::StrCat(held->member(), " ", how);
      instance.closed_at = 0;
    }
    const auto is_its = [&](const auto& entry) { return entry.second.member_id() == member_id; };
    if (std::erase_if(instance.sources, is_its) > 0 && instance.sources.empty())
      instance.readers.clear();
    if (!in_run || instance.run != run_.id || instance.complete()) continue;
    // Its successor's shards must not join those from before the restart.
    instance.closed_at = std::min(instance.closed_at, session_version);
    run_.Reach(instance.version);
  }
  ForgetOldest();
}

void VersionInstances::ForgetOldest() {
  const auto gone = [](const Instance& each) { return each.sources.empty(); };
  for (auto count = std::ranges::count_if(instances_, gone); count > kMaxGoneInstances; --count) {
    instances_.erase(std::ranges::find_if(instances_, gone));
  }
}

void VersionInstances::CountFetch(const v1::Receipt& receipt, const std::string& reader) {
  // Readers fetch a version's newest instance, and count for its earlier instances too.
  for (auto instance = WithId(instances_, receipt.edition()); instance != instances_.end();
       --instance) {
    if (instance->version == receipt.version() && !instance->sources.empty() &&
        instance->readers.size() < kMaxWorkers) {
      instance->readers.insert(reader);
    }
    if (instance == instances_.begin()) break;
  }
}

Readership VersionInstances::ReadershipOf(uint64_t instance) const {
  static const auto* const nobody = new std::set<std::string>;
  const auto found = WithId(instances_, instance);
  if (found == instances_.end()) return {0, UINT64_MAX, nobody};
  return {found->serial, found->begun_at, &found->readers};
}

bool VersionInstances::IsOffered() const {
  return std::ranges::any_of(instances_, [](const auto& each) { return !each.sources.empty(); });
}

void VersionInstances::ForEachOffered(absl::FunctionRef<void(uint64_t, Instant)> visit) const {
  for (const Instance& instance : instances_) {
    if (!instance.sources.empty()) visit(instance.id, instance.since);
  }
}

v1::VersionReport VersionInstances::Report(uint64_t instance) const {
  const Instance& found = *WithId(instances_, instance);
  const auto list = [](google::protobuf::RepeatedPtrField<std::string>& names,
                       const std::string& name) {
    if (std::cmp_less(names.size(), kMaxListed)) *names.Add() = name;
  };
  v1::VersionReport report;
  report.set_version(found.version);
  report.set_edition(found.id);
  // A restarted master never hears of publishers that had gone before it started.
  if (!found.complete() && found.Holder() != nullptr)
    report.set_missing_publishers(found.publishers - found.layouts.size());
  std::set<uint64_t> layouts;
  uint64_t published = 0;
  uint64_t largest = 0;  // For when only readers have it.
  for (const auto& [offer_id, source] : found.sources) {
    const v1::Offer& offer = source.offer();
    list(offer.replica() ? *report.mutable_servers() : *report.mutable_publishers(),
         source.member());
    if (!offer.replica() && layouts.insert(offer.layout()).second) published += offer.bytes();
    largest = std::max(largest, offer.bytes());
  }
  report.set_bytes(found.Holder() != nullptr ? published : largest);
  std::copy_n(found.readers.begin(), std::min(found.readers.size(), kMaxListed),
              google::protobuf::RepeatedPtrFieldBackInserter(report.mutable_readers()));
  report.set_reader_count(found.readers.size());
  return report;
}

std::optional<absl::StatusOr<v1::Edition>> VersionInstances::Find(
    const v1::FindVersionRequest& request) const {
  if (request.has_version()) return FindExactly(request.version());
  if (request.has_edition()) {
    const auto found = WithId(instances_, request.edition());
    if (found != instances_.end()) return Describe(*found);
    return absl::AbortedError("nobody has that version any longer");
  }
  const Instance* newest = Newest(AfterOf(request));
  if (newest == nullptr) return std::nullopt;
  return Describe(*newest);
}

std::optional<int64_t> VersionInstances::AfterOf(const v1::FindVersionRequest& request) const {
  const uint64_t known = request.known_run();
  const bool is_new_run = known < run_.id && (known != 0 || run_.restarted);
  return request.has_after() && !is_new_run ? std::optional(request.after()) : std::nullopt;
}

const VersionInstances::Instance* VersionInstances::Newest(std::optional<int64_t> after) const {
  const Instance* newest = nullptr;
  for (auto instance = instances_.rbegin(); instance != instances_.rend(); ++instance) {
    if (instance->version <= after || !instance->Usable() ||
        Current(instance->version) != &*instance)
      continue;
    newest = &*instance;
    after = instance->version;
  }
  return newest;
}

std::optional<absl::StatusOr<v1::Edition>> VersionInstances::FindExactly(int64_t version) const {
  if (const Instance* instance = Current(version)) {
    if (instance->Usable()) return Describe(*instance);
    if (instance->loss.empty()) return std::nullopt;
    return Error(absl::StatusCode::kAborted, "that version is gone: ", instance->loss);
  }
  if (run_.highest <= version) return std::nullopt;
  return Error(absl::StatusCode::kNotFound, "that version was skipped, or retired long ago; ",
               "version ", *run_.highest, " has been published",
               run_.restarted ? " since its publishers restarted" : "");
}

std::string VersionInstances::DescribeWait(const v1::FindVersionRequest& request) const {
  for (auto instance = instances_.rbegin(); instance != instances_.rend(); ++instance) {
    const bool wanted =
        instance->run == run_.id && (request.has_version() ? instance->version == request.version()
                                                           : instance->version > AfterOf(request));
    if (!wanted || instance->complete() || instance->sources.empty()) continue;
    std::vector<std::string> names;
    for (const auto& [id, source] : instance->sources) names.push_back(source.member());
    std::sort(names.begin(), names.end());
    const bool split =
        std::any_of(std::next(instance), instances_.rend(), [&](const Instance& old) {
          return old.version == instance->version && !old.complete() && !old.sources.empty();
        });
    return absl::StrCat("version ", instance->version, " has ", names.size(), " of its ",
                        instance->publishers, " publishers: ", ListNames(names),
                        !split ? ""
                        : run_.restarted
                            ? "; others published it before the restart, and must publish it again"
                            : "; others published it before one of them went, so all must use a "
                              "new version number");
  }
  if (instances_.empty()) return "nothing has been published under that name";
  return absl::StrCat("the last to be published was version ", instances_.back().version,
                      instances_.back().Usable() ? "" : ", which is gone");
}

}  // namespace tensorferry
