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
  table.AddOnGoing(std::bind_front(&Directory::OnGoing, this));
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
  Book& book = books_[session.id()];
  Holder& holder = book.holders[holdings.member_id()];
  if (holdings.sequence() <= holder.sequence) return &holder;
  const bool is_first = std::exchange(holder.sequence, holdings.sequence()) == 0;
  const SessionRecord::Seat& seat = session.seats().at(holdings.member_id());
  holder.name = seat.name();
  holder.fetched.assign(holdings.fetched().begin(), holdings.fetched().end());

  std::set<Topic*> changed;
  const auto editions_of = [&](const std::string& name) -> VersionInstances& {
    return (*changed.insert(&book.topics[name]).first)->editions;
  };
  // Its last fetches and retirements may be from before this master.
  if (is_first) {
    for (const v1::Receipt& each : holdings.fetched()) editions_of(each.name()).RecallFetched(each);
    for (const v1::Receipt& each : holdings.retired())
      editions_of(each.name()).RecallRetired(each, seat);
  }
  for (const v1::Receipt& receipt : holdings.fetched()) {
    if (book.topics.contains(receipt.name()))
      editions_of(receipt.name()).CountFetch(receipt, seat.name());
  }
  auto dropped = std::exchange(holder.offers, {});
  for (const v1::Offer& offer : holdings.offers())
    holder.offers.insert(dropped.extract(offer.id()));
  for (const auto& [id, offer] : dropped) {
    editions_of(offer.first).Remove(offer.second, "retired it", session.version());
  }
  for (const v1::Offer& offer : holdings.offers()) {
    const auto [entry, is_new] = holder.offers.try_emplace(offer.id());
    auto& [name, place] = entry->second;
    if (is_new) entry->second = {offer.name(), editions_of(offer.name()).Add(session, seat, offer)};
    if (is_new && offer.edition() != 0 && !offer.replica()) Recount(book, offer);
    if (offer.replica() && !offer.filling()) editions_of(name).MarkFilled(place);
  }
  for (Topic* topic : changed) AnswerWaiters(*topic);
  return &holder;
}

// A restarted master may hear of a fetch before it hears of the edition.
void Directory::Recount(Book& book, const v1::Offer& restored) {
  for (const auto& [member_id, holder] : book.holders) {
    for (const v1::Receipt& receipt : holder.fetched) {
      if (receipt.edition() != restored.edition()) continue;
      book.topics[restored.name()].editions.CountFetch(receipt, holder.name);
    }
  }
}

void Directory::FindVersion(const v1::FindVersionRequest& request, const RpcContext& rpc,
                            const Reply<v1::FindVersionResponse>& reply) {
  const auto session = table_.SessionOfCaller(request.caller(), request.member_id());
  if (!session.ok()) return reply(session.status());
  const auto try_answer = [request, reply, record = *session](const VersionInstances& editions) {
    std::optional<absl::StatusOr<v1::Edition>> found = editions.Find(request);
    if (!found) return false;
    if (!found->ok()) return reply(found->status()), true;
    v1::FindVersionResponse response;
    (*response.mutable_edition() = **std::move(found)).set_session_version(record->version());
    return reply(std::move(response)), true;
  };
  Await(**session, request.name(),
        {request.member_id(), "wait for a version of", rpc, try_answer,
         [request](const VersionInstances& editions) { return editions.DescribeWait(request); },
         reply});
}

void Directory::AwaitFetched(const v1::AwaitFetchedRequest& request, const RpcContext& rpc,
                             const Reply<v1::AwaitFetchedResponse>& reply) {
  const auto session = table_.SessionOfCaller(request.caller(), request.member_id());
  if (!session.ok()) return reply(session.status());
  const auto try_answer = [request, reply](const VersionInstances& editions) {
    if (editions.ReadersOf(request.edition()).size() < request.readers()) return false;
    return reply(v1::AwaitFetchedResponse()), true;
  };
  const auto describe_wait = [request](const VersionInstances& editions) {
    const std::set<std::string>& readers = editions.ReadersOf(request.edition());
    return absl::StrCat(readers.size(), " of ", request.readers(), " readers have fetched it",
                        readers.empty() ? "" : ": ", ListNames({readers.begin(), readers.end()}));
  };
  Await(**session, request.name(),
        {request.member_id(), "wait for readers of", rpc, try_answer, describe_wait, reply});
}

void Directory::Await(const SessionRecord& session, const std::string& name, Waiter waiter) {
  if (absl::Status status = CheckSize("the name", name.size(), kMaxPublishedNameSize); !status.ok())
    return waiter.fail(status);
  Book& book = books_[session.id()];
  book.session = &session;
  Topic& topic = book.topics[name];
  if (!waiter.try_answer(topic.editions)) topic.waiters.push_back(std::move(waiter));
}

void Directory::AnswerWaiters(Topic& topic) {
  topic.waiters.remove_if([&](const Waiter& waiter) { return waiter.try_answer(topic.editions); });
}

void Directory::OnGoing(const SessionRecord& session, const std::string& member,
                        const std::string& how) {
  const auto found = books_.find(session.id());
  if (found == books_.end()) return;
  const SessionRecord::Seat* gone = session.SeatNamed(member);
  if (gone == nullptr) return FailWaiters(books_.extract(found).mapped(), absl::AbortedError(how));
  Book& book = found->second;
  for (auto& [name, topic] : book.topics) {
    topic.waiters.remove_if([&](const Waiter& waiter) {
      if (waiter.member_id != gone->id()) return false;
      return waiter.fail(Error(absl::StatusCode::kAborted, "this worker ", how)), true;
    });
    topic.editions.OnDeparture(gone->id(), how, session.version());
    AnswerWaiters(topic);
  }
  book.holders.erase(gone->id());
}

void Directory::AddWaits(WaitList& waits) const {
  for (const auto& [id, book] : books_) {
    const SessionRecord* session = book.session;
    for (const auto& topic : book.topics) {
      for (const Waiter& waiter : topic.second.waiters) {
        waits.Add(waiter.rpc.now, [&] {
          return WaitList::Description{session->seats().at(waiter.member_id).name(),
                                       session->name(),
                                       absl::StrCat(waiter.what, " ", Quoted(topic.first)),
                                       waiter.describe_wait(topic.second.editions)};
        });
      }
    }
  }
}

void Directory::Tick(Instant now) {
  for (auto& [id, book] : books_) {
    for (auto& entry : book.topics) {
      Topic& topic = entry.second;
      topic.waiters.remove_if([&](const Waiter& waiter) {
        if (waiter.rpc.dropped.stop_requested()) return waiter.fail(CallerGone()), true;
        if (now < waiter.rpc.deadline) return false;
        waiter.fail(Error(absl::StatusCode::kDeadlineExceeded,
                          "timed out: ", waiter.describe_wait(topic.editions)));
        return true;
      });
    }
    std::erase_if(book.topics, [](const auto& entry) {
      return entry.second.editions.empty() && entry.second.waiters.empty();
    });
  }
}

void Directory::FailWaiters(const Book& book, const absl::Status& status) {
  for (const auto& [name, topic] : book.topics) {
    for (const Waiter& waiter : topic.waiters) waiter.fail(status);
  }
}

void Directory::Shutdown() {
  for (const auto& [id, book] : std::exchange(books_, {})) FailWaiters(book, MasterStopping());
}

}  // namespace tensorferry
