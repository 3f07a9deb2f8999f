#include "control/directory/directory.h"

#include <algorithm>

#include "base/limits.h"

namespace tensorferry {
namespace {

constexpr size_t kMaxVersionsListed = 1000;
// An audience is as large as its session, so only this many ended names keep theirs.
constexpr size_t kEndedAudiencesKept = 100;
// How often the costlier part of a tick runs.
constexpr Nanos kReviewInterval = std::chrono::milliseconds(100);

absl::Status CheckLimits(const v1::Holdings& holdings) {
  FERRY_RETURN_IF_ERROR(CheckCount("publications", holdings.offers_size(), kMaxPublications));
  for (const v1::Offer& offer : holdings.offers()) {
    FERRY_RETURN_IF_ERROR(CheckSize("the name", offer.name().size(), kMaxPublishedNameSize));
    FERRY_RETURN_IF_ERROR(CheckSize("the metadata", offer.meta().size(), kMaxPublishedMetaSize));
    if (offer.publishers() == 0) return Invalid("publishers must be at least 1");
  }
  return absl::OkStatus();
}

}  // namespace

Directory::Directory(SessionTable& table) : table_(table) {
  table.AddDepartureObserver(std::bind_front(&Directory::OnDeparture, this));
}

Directory::Topic& Directory::SessionState::Use(const std::string& name) {
  Topic& topic = topics[name];
  topic.last_used = ++uses;
  return topic;
}

Directory::SessionState& Directory::StateOf(const SessionRecord& session) {
  SessionState& state = sessions_[session.id()];
  state.session = &session;
  return state;
}

absl::StatusOr<v1::AdvertiseResponse> Directory::Advertise(const v1::AdvertiseRequest& request) {
  FERRY_ASSIGN_OR_RETURN(const SessionRecord* session,
                         table_.SessionOfCaller(request.caller(), request.holdings().member_id()));
  FERRY_ASSIGN_OR_RETURN(const Holder* holder, Apply(*session, request.holdings()));
  v1::AdvertiseResponse response;
  for (const auto& [id, offer] : holder->offers) *response.add_placements() = offer.second;
  return response;
}

void Directory::OnHeartbeat(const v1::HeartbeatRequest& heartbeat) {
  for (const v1::Holdings& holdings : heartbeat.holdings()) {
    const auto session = table_.SessionOfCaller(heartbeat.caller(), holdings.member_id());
    if (session.ok()) Apply(**session, holdings).IgnoreError();
  }
}

absl::StatusOr<const Directory::Holder*> Directory::Apply(const SessionRecord& session,
                                                          const v1::Holdings& holdings) {
  FERRY_RETURN_IF_ERROR(CheckLimits(holdings));
  SessionState& state = StateOf(session);
  Holder& holder = state.holders[holdings.member_id()];
  if (holdings.sequence() <= holder.sequence) return &holder;
  const bool is_first = std::exchange(holder.sequence, holdings.sequence()) == 0;
  const SessionRecord::Member& member = session.members().at(holdings.member_id());
  holder.name = member.name();
  holder.fetched.assign(holdings.fetched().begin(), holdings.fetched().end());

  std::set<Topic*> changed;
  const auto instances_of = [&](const std::string& name) -> VersionInstances& {
    return (*changed.insert(&state.Use(name)).first)->instances;
  };
  // The member's last fetches and retirements may be from before this master started.
  if (is_first) {
    for (const v1::Receipt& each : holdings.fetched())
      instances_of(each.name()).RecallFetched(each);
    for (const v1::Receipt& each : holdings.retired())
      instances_of(each.name()).RecallRetired(each, member);
  }
  for (const v1::Receipt& receipt : holdings.fetched()) {
    // Receipts come again and again, so they are no use of the name.
    const auto topic = state.topics.find(receipt.name());
    if (topic == state.topics.end()) continue;
    changed.insert(&topic->second);
    topic->second.instances.CountFetch(receipt, member.name());
    topic->second.audience.NoteFetched(member, receipt.stamp().serial());
  }
  auto dropped = std::exchange(holder.offers, {});
  for (const v1::Offer& offer : holdings.offers())
    holder.offers.insert(dropped.extract(offer.id()));
  for (const auto& [id, offer] : dropped) {
    instances_of(offer.first).Remove(offer.second, "retired it", session.version());
  }
  for (const v1::Offer& offer : holdings.offers()) {
    const auto [entry, is_new] = holder.offers.try_emplace(offer.id());
    auto& [name, place] = entry->second;
    if (is_new)
      entry->second = {offer.name(), instances_of(offer.name()).Add(session, member, offer)};
    if (is_new && !offer.replica()) state.topics[name].audience.NotePublished(member);
    if (is_new && offer.edition() != 0 && !offer.replica()) Recount(state, offer);
    if (offer.replica() && !offer.filling()) instances_of(name).MarkFilled(place);
  }
  for (Topic* topic : changed) topic->AnswerWaiters();
  return &holder;
}

// A restarted master may learn of a fetch before it learns of the instance that was fetched.
void Directory::Recount(SessionState& state, const v1::Offer& restored) {
  for (const auto& [member_id, holder] : state.holders) {
    for (const v1::Receipt& receipt : holder.fetched) {
      if (receipt.edition() != restored.edition()) continue;
      state.topics[restored.name()].instances.CountFetch(receipt, holder.name);
    }
  }
}

void Directory::FindVersion(const v1::FindVersionRequest& request, const RpcContext& rpc,
                            const Reply<v1::FindVersionResponse>& reply) {
  const auto session = table_.SessionOfCaller(request.caller(), request.member_id());
  if (!session.ok()) return reply(session.status());
  const auto try_answer = [request, reply, record = *session](const Topic& topic) {
    std::optional<absl::StatusOr<v1::Edition>> found = topic.instances.Find(request);
    if (!found) return false;
    if (!found->ok()) return reply(found->status()), true;
    v1::FindVersionResponse response;
    (*response.mutable_edition() = **std::move(found)).set_session_version(record->version());
    return reply(std::move(response)), true;
  };
  Await(**session, request.name(),
        {request.member_id(), "wait for a version of", rpc, try_answer,
         [request](const VersionInstances& instances) { return instances.DescribeWait(request); },
         reply});
}

void Directory::AwaitFetched(const v1::AwaitFetchedRequest& request, const RpcContext& rpc,
                             const Reply<v1::AwaitFetchedResponse>& reply) {
  const auto session = table_.SessionOfCaller(request.caller(), request.member_id());
  if (!session.ok()) return reply(session.status());
  const auto try_answer = [request, reply, record = *session](Topic& topic) {
    const Readership instance = topic.instances.ReadershipOf(request.edition());
    if (instance.readers->size() < request.readers()) return false;
    if (request.readers() > 0) topic.audience.NoteSatisfied(instance.serial, record->version());
    return reply(v1::AwaitFetchedResponse()), true;
  };
  const auto describe_wait = [request](const VersionInstances& instances) {
    const std::set<std::string>& readers = *instances.ReadershipOf(request.edition()).readers;
    return absl::StrCat(readers.size(), " of ", request.readers(), " readers have fetched it",
                        readers.empty() ? "" : ": ", ListNames({readers.begin(), readers.end()}));
  };
  Await(**session, request.name(),
        {request.member_id(), "wait for readers of", rpc, try_answer, describe_wait, reply,
         Quorum{request.edition(), request.readers()}});
}

void Directory::Await(const SessionRecord& session, const std::string& name, Waiter waiter) {
  if (absl::Status status = CheckSize("the name", name.size(), kMaxPublishedNameSize); !status.ok())
    return waiter.fail(status);
  SessionState& state = StateOf(session);
  Topic& topic = state.Use(name);
  state.holders.try_emplace(waiter.member_id);
  if (!waiter.quorum) topic.audience.NoteAsked(session.members().at(waiter.member_id));
  if (!waiter.try_answer(topic)) topic.waiters.push_back(std::move(waiter));
}

void Directory::OnDeparture(const SessionRecord& session, const std::string& who,
                            const std::string& how) {
  SessionState& state = StateOf(session);
  const SessionRecord::Member* gone = session.FindByName(who);
  if (gone == nullptr)
    return FailWaiters(sessions_.extract(session.id()).mapped(), absl::AbortedError(how));
  RememberDeparture(state, *gone, how);
  for (auto& [name, topic] : state.topics) {
    topic.waiters.remove_if([&](const Waiter& waiter) {
      if (waiter.member_id != gone->id()) return false;
      return waiter.fail(Error(absl::StatusCode::kAborted, "this worker ", how)), true;
    });
    topic.instances.OnDeparture(gone->id(), how, session.version());
    topic.AnswerWaiters();
  }
  state.holders.erase(gone->id());
}

void Directory::RememberDeparture(SessionState& state, const SessionRecord::Member& gone,
                                  const std::string& how) const {
  std::erase_if(state.departed, [&](const auto& earlier) { return earlier.name == gone.name(); });
  state.departed.push_back({.name = gone.name(),
                            .job = gone.parsed_name.job,
                            .how = how,
                            .used_directory = state.holders.contains(gone.id()),
                            .joined_version = gone.joined_version(),
                            .left_version = state.session->version() + 1,
                            .left_at = now_});
  if (state.departed.size() <= kDepartedPeersKept) return;
  const std::string& oldest = state.departed.front().name;
  if (state.session->FindByName(oldest) == nullptr) {
    for (auto& [name, topic] : state.topics) topic.audience.Forget(oldest);
  }
  state.departed.pop_front();
}

void Directory::ReportVersions(Instant now, v1::DescribeClusterResponse& response) const {
  struct Offered {
    const SessionRecord* session;
    const std::pair<const std::string, Topic>* topic;
    uint64_t instance;
  };
  Oldest<Offered> versions(kMaxVersionsListed);
  for (const auto& [id, state] : sessions_) {
    const SessionRecord* session = state.session;
    for (const auto& topic : state.topics) {
      topic.second.instances.ForEachOffered([&](uint64_t instance, Instant since) {
        versions.Add(since, [&] { return Offered{session, &topic, instance}; });
      });
    }
  }
  response.set_version_count(versions.count());
  for (const auto& [since, offered] : versions.items()) {
    v1::VersionReport& report = *response.add_versions() =
        offered.topic->second.instances.Report(offered.instance);
    report.set_session(offered.session->name());
    report.set_name(Printable(offered.topic->first));
    report.set_age_ns(std::max(now - since, Nanos()).count());
  }
}

void Directory::AddWaits(WaitList& waits) const {
  for (const auto& [id, state] : sessions_) {
    const SessionRecord* session = state.session;
    for (const auto& topic : state.topics) {
      for (const Waiter& waiter : topic.second.waiters) {
        waits.Add(waiter.rpc.now, [&] {
          return WaitList::Description{session->members().at(waiter.member_id).name(),
                                       session->name(),
                                       absl::StrCat(waiter.what, " ", Quoted(topic.first)),
                                       waiter.describe_wait(topic.second.instances)};
        });
      }
    }
  }
}

void Directory::FailHopelessWaits(const SessionState& state, Topic& topic, Instant now) {
  std::map<uint64_t, Prospects> prospects;  // By instance: all its publishers may be waiting.
  topic.waiters.remove_if([&](const Waiter& waiter) {
    if (!waiter.quorum) return false;
    const auto [entry, is_new] = prospects.try_emplace(waiter.quorum->instance);
    if (is_new) {
      entry->second = topic.audience.ProspectsOf(topic.instances.ReadershipOf(entry->first),
                                                 *state.session, state.departed);
    }
    const absl::Status status = entry->second.Check(
        waiter.quorum->readers, state.session->members().at(waiter.member_id), now);
    if (!status.ok()) waiter.fail(status);
    return !status.ok();
  });
}

// A name has ended once nobody offers it or waits for it.
void Directory::ForgetEndedNames(SessionState& state) {
  if (state.topics.size() <= kEndedAudiencesKept ||
      state.uses < state.trimmed_at + kEndedAudiencesKept)
    return;
  state.trimmed_at = state.uses;
  std::vector<decltype(state.topics)::iterator> ended;
  for (auto topic = state.topics.begin(); topic != state.topics.end(); ++topic) {
    if (topic->second.waiters.empty() && !topic->second.instances.IsOffered()) {
      ended.push_back(topic);
    } else {
      topic->second.last_used = state.uses;  // Or it would be the first to go when its owner dies.
    }
  }
  std::ranges::sort(ended, std::greater(),
                    [](const auto& topic) { return topic->second.last_used; });
  size_t kept = 0;
  for (size_t i = 0; i < ended.size(); ++i) {
    Topic& topic = ended[i]->second;
    if (i >= kEndedAudiencesKept) topic.audience = {};
    // A name that was only asked for has nothing else to remember.
    const bool keeps =
        topic.instances.empty() ? i < kEndedAudiencesKept : ++kept <= kEndedNamesKept;
    if (!keeps) state.topics.erase(ended[i]);
  }
}

void Directory::Tick(Instant now) {
  now_ = now;
  const bool reviews = now >= next_review_;
  if (reviews) next_review_ = now + kReviewInterval;
  for (auto& [id, state] : sessions_) {
    for (auto& entry : state.topics) {
      Topic& topic = entry.second;
      if (topic.waiters.empty()) continue;
      if (reviews && !state.departed.empty()) FailHopelessWaits(state, topic, now);
      topic.waiters.remove_if([&](const Waiter& waiter) {
        if (waiter.rpc.dropped.stop_requested()) return waiter.fail(CallerGone()), true;
        if (now < waiter.rpc.deadline) return false;
        waiter.fail(Error(absl::StatusCode::kDeadlineExceeded,
                          "timed out: ", waiter.describe_wait(topic.instances)));
        return true;
      });
    }
    if (reviews) ForgetEndedNames(state);
  }
}

void Directory::FailWaiters(const SessionState& state, const absl::Status& status) {
  for (const auto& [name, topic] : state.topics) {
    for (const Waiter& waiter : topic.waiters) waiter.fail(status);
  }
}

void Directory::Shutdown() {
  for (const auto& [id, state] : std::exchange(sessions_, {})) FailWaiters(state, MasterStopping());
}

}  // namespace tensorferry
