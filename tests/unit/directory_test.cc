// Which departures end a wait for readers, and what the directory forgets, under a moved clock.

#include "control/directory/directory.h"

#include "base/limits.h"
#include "control/security/trust.h"
#include "tests/support/log_capture.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

class DirectoryLogic : public testing::Test {
 protected:
  DirectoryLogic() {
    v1::StoredSession session;
    session.set_name("s");
    session.set_id(1);
    table_.Force({{{.session_id = 1, .version = 1, .created = session}}});
    Join("trainer/0");
  }

  const SessionRecord& record() const { return table_.records().at("s"); }

  void Join(const std::string& name) {
    const uint64_t id = ++last_id_;
    Member& member = members_[name] = {};
    member.caller.set_incarnation(id);
    member.caller.set_key(std::string(kWorkerKeySize, 'k'));
    member.holdings.set_member_id(id);
    v1::RegisterRequest request;
    request.set_protocol_version(kControlProtocolVersion);
    request.set_key(member.caller.key());
    request.mutable_worker()->set_name(Must(WorkerName::Parse(name)).ToString());
    request.mutable_worker()->set_incarnation(id);
    request.mutable_worker()->add_devices("/device:CPU:0");
    registry_.Register(request, {now_}, [](const auto& response) { EXPECT_OK(response); });
    v1::StoredMember stored;
    stored.mutable_member()->set_id(id);
    stored.mutable_member()->set_name(request.worker().name());
    stored.mutable_member()->set_joined_version(record().version() + 1);
    *stored.mutable_member()->mutable_worker() = request.worker();
    table_.Force({{{.session_id = 1, .version = record().version() + 1, .members = {stored}}}});
  }

  void Leave(const std::string& name, bool died = false) {
    const v1::Caller& caller = members_.at(name).caller;
    table_.Force({{{.session_id = 1,
                    .version = record().version() + 1,
                    .departure = SessionChange::Departure{caller.incarnation(), died, "so"}}}});
    registry_.Unregister(caller);
  }
  void Kill(const std::string& name) { Leave(name, /*died=*/true); }

  // It retires the one before.
  void Publish(const std::string& name = "w", const std::string& publisher = "trainer/0") {
    v1::Holdings& holdings = members_.at(publisher).holdings;
    holdings.clear_offers();
    v1::Offer& offer = *holdings.add_offers();
    offer.set_id(++last_id_);
    offer.set_name(name);
    offer.set_version(static_cast<int64_t>(last_id_));
    offer.set_publishers(1);
    const v1::Placement place = Advertise(publisher).placements(0);
    newest_.set_name(name);
    newest_.set_version(offer.version());
    newest_.set_publishers(1);
    newest_.set_edition(place.edition());
    *newest_.mutable_stamp() = place.stamp();
  }

  absl::Status Ask(const std::string& reader, const std::string& name = "w",
                   std::optional<int64_t> version = {}) {
    v1::FindVersionRequest request;
    request.set_name(name);
    if (version) request.set_version(*version);
    return Await(&Directory::FindVersion, reader, request, std::chrono::milliseconds(1));
  }

  void Fetch(const std::string& reader) {
    EXPECT_OK(Ask(reader, newest_.name()));
    *members_.at(reader).holdings.add_fetched() = newest_;
    Advertise(reader);
  }

  absl::Status WaitFetched(uint64_t readers, int seconds = 10,
                           const std::string& publisher = "trainer/0") {
    v1::AwaitFetchedRequest request;
    request.set_name(newest_.name());
    request.set_edition(newest_.edition());
    request.set_readers(readers);
    return Await(&Directory::AwaitFetched, publisher, request, std::chrono::seconds(seconds));
  }

  void Tick() { directory_.Tick(now_ += std::chrono::milliseconds(100)); }

  v1::Receipt newest_;

 private:
  struct Member {
    v1::Caller caller;
    v1::Holdings holdings;
  };

  v1::AdvertiseResponse Advertise(const std::string& name) {
    Member& member = members_.at(name);
    member.holdings.set_sequence(member.holdings.sequence() + 1);
    v1::AdvertiseRequest request;
    *request.mutable_caller() = member.caller;
    *request.mutable_holdings() = member.holdings;
    return Must(directory_.Advertise(request));
  }

  template <typename Method, typename Request>
  absl::Status Await(Method method, const std::string& name, Request request, Nanos timeout) {
    *request.mutable_caller() = members_.at(name).caller;
    request.set_member_id(request.caller().incarnation());
    std::optional<absl::Status> outcome;
    (directory_.*method)(request, {now_, now_ + timeout},
                         [&](const auto& response) { outcome = response.status(); });
    while (!outcome) Tick();
    return *outcome;
  }

  LogCapture log_;
  Instant now_;
  uint64_t last_id_ = 0;
  std::map<std::string, Member> members_;
  WorkerRegistry registry_{std::chrono::seconds(1), 5};
  SessionTable table_{registry_};
  Directory directory_{table_};
};

TEST_F(DirectoryLogic, ReaderThatFetchedAndLeftCountsAndOneThatDidNotIsNamed) {
  for (const char* name : {"rollout/0", "rollout/1", "rollout/2"}) Join(name);
  Publish();
  Fetch("rollout/0");
  Leave("rollout/0");
  Kill("rollout/1");
  EXPECT_OK(WaitFetched(1));
  EXPECT_THAT(WaitFetched(2), Fails(kDeadlineExceeded)) << "rollout/2 may still fetch";
  EXPECT_THAT(WaitFetched(3, 1), Fails(kUnavailable, "1 of 3", "task:1 died: so"));
  EXPECT_THAT(WaitFetched(4), Fails(kDeadlineExceeded)) << "more must be about to join";
  Join("rollout/1");
  EXPECT_THAT(WaitFetched(3), Fails(kDeadlineExceeded));
}

TEST_F(DirectoryLogic, MemberOfAnotherJobIsNotMissedAndHidesNoLossForLong) {
  for (const char* name : {"rollout/0", "logger/0", "logger/1"}) Join(name);
  Publish();
  Fetch("rollout/0");
  Kill("logger/0");
  EXPECT_THAT(WaitFetched(2), Fails(kDeadlineExceeded));
  Publish();
  Leave("rollout/0");
  EXPECT_THAT(WaitFetched(1, 2), Fails(kDeadlineExceeded)) << "logger/1 might stand in";
  EXPECT_THAT(WaitFetched(1), Fails(kUnavailable, "rollout/replica:0/task:0 left"));
}

TEST_F(DirectoryLogic, MemberOfTheSameJobThatCameForAnotherNameIsNotMissed) {
  for (const char* name : {"fetch/0", "fetch/1"}) Join(name);
  Publish();
  Fetch("fetch/0");
  EXPECT_THAT(Ask("fetch/1", "another name"), Fails(kDeadlineExceeded));
  Kill("fetch/1");
  EXPECT_THAT(WaitFetched(2), Fails(kDeadlineExceeded));
}

TEST_F(DirectoryLogic, BeforeAnyoneHasAskedOnlyIdleMembersThatSawThePublishingAreMissed) {
  for (const char* name : {"early/0", "trainer/1", "other/0", "rollout/0"}) Join(name);
  Kill("early/0");
  Publish();
  Join("passing/0");
  EXPECT_THAT(Ask("other/0", "another name"), Fails(kDeadlineExceeded));
  for (const char* name : {"trainer/1", "other/0", "passing/0", "rollout/0"}) Leave(name);
  EXPECT_THAT(WaitFetched(1, 2), Fails(kDeadlineExceeded));
  EXPECT_THAT(WaitFetched(2), Fails(kDeadlineExceeded));
  EXPECT_THAT(WaitFetched(1), Fails(kUnavailable, "rollout/replica:0/task:0 left"));
}

TEST_F(DirectoryLogic, ReadersMayComeForOneVersionEach) {
  for (const char* name : {"judge/0", "judge/0", "judge/1"}) {
    Publish();
    EXPECT_THAT(WaitFetched(1), Fails(kDeadlineExceeded));
    Join(name);
    Fetch(name);
    Leave(name);
  }
}

TEST_F(DirectoryLogic, ReaderThatWentBetweenVersionsIsMissedUntilAWaitDoesWithoutIt) {
  for (const char* name : {"rollout/0", "rollout/1"}) Join(name);
  Publish();
  Fetch("rollout/0");
  Fetch("rollout/1");
  Leave("rollout/1");
  EXPECT_OK(WaitFetched(2));
  Publish();
  Fetch("rollout/0");
  EXPECT_THAT(WaitFetched(2), Fails(kUnavailable, "task:1 left"));
  EXPECT_OK(WaitFetched(1));
  Publish();
  EXPECT_THAT(WaitFetched(2), Fails(kDeadlineExceeded));
}

TEST_F(DirectoryLogic, PublisherIsNotToldOfDeathsFromBeforeItJoined) {
  Join("rollout/0");
  Publish();
  Fetch("rollout/0");
  Kill("rollout/0");
  Publish();
  EXPECT_THAT(WaitFetched(1), Fails(kUnavailable, "task:0 died"));
  Join("trainer/1");
  Publish("w", "trainer/1");
  EXPECT_THAT(WaitFetched(1, 10, "trainer/1"), Fails(kDeadlineExceeded));
}

TEST_F(DirectoryLogic, OldestDeparturesAreForgottenAndNoReaderCountsTwice) {
  Join("rollout/0");
  Join("rollout/1");
  Publish();
  Fetch("rollout/0");
  Kill("rollout/1");
  Leave("rollout/0");
  const auto pass = [&](size_t task) {
    Join(absl::StrCat("passing/", task));
    Leave(absl::StrCat("passing/", task));
  };
  for (size_t task = 2; task < kDepartedPeersKept; ++task) pass(task);
  EXPECT_THAT(WaitFetched(2), Fails(kUnavailable, "task:1 died"));
  pass(0);
  pass(1);
  Join("rollout/0");
  Fetch("rollout/0");
  EXPECT_THAT(WaitFetched(2), Fails(kDeadlineExceeded, "1 of 2"));
}

TEST_F(DirectoryLogic, OldestEndedNamesAreForgottenAndOfferedOnesNever) {
  Join("trainer/1");
  Join("rollout/0");
  Publish("held", "trainer/1");
  const int64_t held = newest_.version();
  const int64_t names = kEndedNamesKept + 200;
  for (int64_t i = 1; i <= names; ++i) {
    Publish(absl::StrCat(i));
    if (i % 1000 == 0) Tick();
  }
  Tick();
  EXPECT_OK(Ask("rollout/0", "held", held));
  EXPECT_THAT(Ask("rollout/0", "199", held + 199), Fails(kDeadlineExceeded, "nothing has been"));
  EXPECT_THAT(Ask("rollout/0", "200", held + 200), Fails(kAborted, "retired it"));

  // A name's age counts from its end.
  Kill("trainer/1");
  for (int i = 0; i < 200; ++i) Publish(absl::StrCat("more ", i));
  Tick();
  EXPECT_THAT(Ask("rollout/0", "held", held), Fails(kAborted, "died"));
}

}  // namespace
}  // namespace tensorferry
