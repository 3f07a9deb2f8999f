#include "control/directory/directory.h"

#include "base/limits.h"

namespace tensorferry {
namespace {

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
  SessionState& state = sessions_[session.id()];
  Holder& holder = state.holders[holdings.member_id()];
  if (holdings.sequence() <= holder.sequence) return &holder;
  const bool is_first = std::exchange(holder.sequence, holdings.sequence()) == 0;
  const SessionRecord::Member& member = session.members().at(holdings.member_id());
  holder.name = member.name();
  holder.fetched.assign(holdings.fetched().begin(), holdings.fetched().end());

  std::set<Topic*> changed;
  const auto instances_of = [&](const std::string& name) -> VersionInstances& {
    return (*changed.insert(&state.topics[name]).first)->instances;
  };
  // The member's last fetches and retirements may be from before this master started.
  if (is_first) {
    for (const v1::Receipt& each : holdings.fetched())
      instances_of(each.name()).RecallFetched(each);
    for (const v1::Receipt& each : holdings.retired())
      instances_of(each.name()).RecallRetired(each, member);
  }
  for (const v1::Receipt& receipt : holdings.fetched()) {
    if (state.topics.contains(receipt.name()))
      instances_of(receipt.name()).CountFetch(receipt, member.name());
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
  const auto try_answer = [request, reply, record = *session](const VersionInstances& instances) {
    std::optional<absl::StatusOr<v1::Edition>> found = instances.Find(request);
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
  const auto try_answer = [request, reply](const VersionInstances& instances) {
    if (instances.ReadersOf(request.edition()).size() < request.readers()) return false;
    return reply(v1::AwaitFetchedResponse()), true;
  };
  const auto describe_wait = [request](const VersionInstances& instances) {
    const std::set<std::string>& readers = instances.ReadersOf(request.edition());
    return absl::StrCat(readers.size(), " of ", request.readers(), " readers have fetched it",
                        readers.empty() ? "" : ": ", ListNames({readers.begin(), readers.end()}));
  };
  Await(**session, request.name(),
        {request.member_id(), "wait for readers of", rpc, try_answer, describe_wait, reply});
}

void Directory::Await(const SessionRecord& session, const std::string& name, Waiter waiter) {
  if (absl::Status status = CheckSize("the name", name.size(), kMaxPublishedNameSize); !status.ok())
    return waiter.fail(status);
  SessionState& state = sessions_[session.id()];
  state.session = &session;
  Topic& topic = state.topics[name];
  if (!waiter.try_answer(topic.instances)) topic.waiters.push_back(std::move(waiter));
}

void Directory::OnDeparture(const SessionRecord& session, const std::string& who,
                            const std::string& how) {
  const auto found = sessions_.find(session.id());
  if (found == sessions_.end()) return;
  const SessionRecord::Member* gone = session.FindByName(who);
  if (gone == nullptr)
    return FailWaiters(sessions_.extract(found).mapped(), absl::AbortedError(how));
  SessionState& state = found->second;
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

void Directory::Tick(Instant now) {
  for (auto& [id, state] : sessions_) {
    for (auto& entry : state.topics) {
      Topic& topic = entry.second;
      topic.waiters.remove_if([&](const Waiter& waiter) {
        if (waiter.rpc.dropped.stop_requested()) return waiter.fail(CallerGone()), true;
        if (now < waiter.rpc.deadline) return false;
        waiter.fail(Error(absl::StatusCode::kDeadlineExceeded,
                          "timed out: ", waiter.describe_wait(topic.instances)));
        return true;
      });
    }
    std::erase_if(state.topics, [](const auto& entry) {
      return entry.second.instances.empty() && entry.second.waiters.empty();
    });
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
