// The registry and the session table, under a clock that the test moves.

#include "control/master/request_log.h"
#include "control/master/shutdown_coordinator.h"
#include "control/security/trust.h"
#include "control/sessions/session_admin.h"
#include "tests/support/log_capture.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::Optional;

template <typename Response>
using Answer = std::optional<absl::StatusOr<Response>>;

template <typename Response>
Reply<Response> Into(Answer<Response>& answer) {
  return [&answer](absl::StatusOr<Response> response) {
    EXPECT_FALSE(answer.has_value()) << "answered twice";
    answer = std::move(response);
  };
}

v1::Caller CallerOf(uint64_t incarnation) {
  v1::Caller caller;
  caller.set_incarnation(incarnation);
  caller.set_key(std::string(kWorkerKeySize, static_cast<char>(incarnation)));
  return caller;
}

class MasterLogic : public testing::Test {
 protected:
  struct FakeWorker {
    bool confirms = true;
    bool beats = true;
    bool waiting = false;
    uint64_t seen_news = 0;
    int changes_heard = 0;
    std::map<uint64_t, v1::MemberNews> memberships;
  };

  void Register(
      const std::string& name, uint64_t incarnation,
      const Reply<v1::RegisterResponse>& reply = [](const auto&) {}) {
    v1::RegisterRequest request;
    request.mutable_worker()->set_name(name);
    request.mutable_worker()->set_incarnation(incarnation);
    request.set_key(CallerOf(incarnation).key());
    request.set_protocol_version(protocol_);
    request.mutable_worker()->add_devices("/device:CPU:0");
    if (name.starts_with("gpu")) request.mutable_worker()->add_devices("/device:GPU:0");
    registry_.Register(request, {now_, kNever, true, dropped_}, reply);
    workers_[incarnation];
  }

  void Advance(Nanos span) {
    for (const Instant end = now_ + span; now_ < end;) {
      for (auto& [incarnation, worker] : workers_) {
        if (worker.beats && !worker.waiting) Beat(incarnation, worker);
      }
      now_ += 50ms;
      table_.Tick(now_);
      sessions_.Tick(now_);
      registry_.Tick(now_, caught_up_);
    }
  }

  void Create(const std::vector<std::string>& filters, Answer<v1::CreateSessionResponse>& answer) {
    v1::CreateSessionRequest request;
    request.set_name("s");
    request.mutable_config()->mutable_filters()->Add(filters.begin(), filters.end());
    sessions_.Create(request, {now_, now_ + 25s}, Into(answer));
  }

  void Join(uint64_t incarnation, Nanos then = 600ms) {
    v1::JoinSessionRequest request;
    request.set_name("s");
    *request.mutable_caller() = CallerOf(incarnation);
    request.set_member_id(100 + incarnation);
    sessions_.Join(request, {now_}, [](const auto& response) { EXPECT_OK(response); });
    Advance(then);
  }

  uint32_t protocol_ = kControlProtocolVersion;
  LogCapture log_;
  Instant now_;
  Instant caught_up_ = kNever;
  std::stop_token dropped_;
  std::map<uint64_t, FakeWorker> workers_;
  WorkerRegistry registry_{1s, 5};
  SessionTable table_{registry_};
  GraphPlanner graphs_{registry_, table_};
  SessionAdmin sessions_{registry_, table_, graphs_, 60s, 100};

 private:
  void Beat(uint64_t incarnation, FakeWorker& worker) {
    v1::HeartbeatRequest request;
    *request.mutable_caller() = CallerOf(incarnation);
    for (const auto& [id, news] : worker.memberships) {
      if (!news.has_session() || news.session().extent() == v1::SessionUpdate::OWN_PART) continue;
      v1::Standing& standing = *request.add_standings();
      standing.set_member_id(id);
      standing.set_version(news.session().version());
    }
    if (registry_.Find(incarnation) != nullptr) table_.OnHeartbeat(request);
    request.set_seen_news(worker.seen_news);
    worker.waiting = true;
    registry_.Heartbeat(request, {now_},
                        [&worker](const absl::StatusOr<v1::HeartbeatResponse>& response) {
                          worker.waiting = false;
                          if (!response.ok() || !worker.confirms) return;
                          worker.seen_news = response->news();
                          worker.changes_heard += response->changes_size();
                          for (const v1::MemberNews& news : response->changes())
                            worker.memberships[news.member_id()] = news;
                        });
  }
};

TEST_F(MasterLogic, WorkerIsRemovedAfterFiveMissedHeartbeats) {
  Register("a/0", 1);
  Register("a/1", 2);
  workers_[2].beats = false;
  Advance(4900ms);
  EXPECT_NE(registry_.Find(2), nullptr);
  Advance(100ms);
  EXPECT_THAT(registry_.Find(CallerOf(2)), Fails(kNotFound));
  EXPECT_THAT(log_.text(),
              HasSubstr("/job:a/replica:0/task:1 is gone: it sent no heartbeat for 5s"));
  Advance(60s);
  EXPECT_NE(registry_.Find(1), nullptr);
}

TEST_F(MasterLogic, MasterThatWasItselfStoppedBlamesNobody) {
  Register("a/0", 1);
  Advance(1s);
  registry_.Tick(now_ += 60s);
  EXPECT_NE(registry_.Find(1), nullptr);
}

TEST_F(MasterLogic, BusyMasterBlamesAWorkerOnlyOnceOthersAreHeard) {
  Register("a/0", 1);
  Register("a/1", 2);
  Advance(1s);
  caught_up_ = now_;
  workers_[1].beats = workers_[2].beats = false;
  Advance(10s);
  EXPECT_EQ(registry_.List().size(), 2);
  workers_[1].beats = true;
  Advance(6s);
  EXPECT_THAT(registry_.List(), testing::ElementsAre(registry_.Find(1)));
}

TEST_F(MasterLogic, ChangesOfALargeSessionAreGathered) {
  for (int i = 1; i <= 300; ++i) Register(absl::StrCat("a/", i), i);
  for (int i = 1; i <= 200; ++i) Join(i, 0s);
  Advance(1s);
  const int before = workers_[1].changes_heard;
  for (int i = 201; i <= 300; ++i) Join(i, 50ms);
  Advance(1s);
  EXPECT_EQ(workers_[1].memberships.begin()->second.session().version(), 300);
  EXPECT_LT(workers_[1].changes_heard - before, 30);
}

TEST_F(MasterLogic, CrowdThatJoinsAtOnceIsToldInTurnsAndKeepsItsHeartbeats) {
  constexpr int kCrowd = 400;
  for (int i = 1; i <= kCrowd; ++i) Register(absl::StrCat("a/", i), i);
  for (int i = 1; i <= kCrowd; ++i) Join(i, 0s);
  const auto notified = [&] {
    return std::count_if(workers_.begin(), workers_.end(),
                         [](const auto& entry) { return entry.second.changes_heard > 0; });
  };
  caught_up_ = now_;
  Advance(50ms);
  EXPECT_LT(notified(), kCrowd / 4);
  Advance(10s);
  EXPECT_EQ(notified(), kCrowd);
  EXPECT_EQ(registry_.List().size(), kCrowd);
}

TEST_F(MasterLogic, NameInUseWaitsOneTimeoutForItsHolder) {
  Register("a/0", 1);
  Answer<v1::RegisterResponse> refused;
  Register("/job:a/task:0", 2, Into(refused));
  Advance(4900ms);
  EXPECT_FALSE(refused.has_value());
  Advance(1100ms);  // Until the holder's next heartbeat.
  EXPECT_THAT(refused, Optional(Fails(kAlreadyExists, "/job:a/replica:0/task:0")));

  workers_[1].beats = false;
  Answer<v1::RegisterResponse> granted;
  Register("a/0", 3, Into(granted));
  Advance(5s);
  EXPECT_THAT(granted, Optional(Fails(kOk)));
}

TEST_F(MasterLogic, NameOfADeadWorkerPassesOnThoughTheMasterWasSuspended) {
  Register("a/0", 1);
  Advance(1s);
  workers_[1].beats = false;
  Answer<v1::RegisterResponse> granted;
  Register("a/0", 2, Into(granted));
  now_ += 30s;
  Advance(6s);
  EXPECT_THAT(granted, Optional(Fails(kOk)));
}

TEST_F(MasterLogic, NameOfADeadWorkerPassesOnThoughTheMasterIsBehind) {
  Register("a/0", 1);
  Advance(1s);
  workers_[1].beats = false;
  Answer<v1::RegisterResponse> granted;
  Register("a/0", 2, Into(granted));
  caught_up_ = now_;
  Advance(10s);
  caught_up_ = kNever;
  Advance(6s);
  EXPECT_THAT(granted, Optional(Fails(kOk)));
}

TEST_F(MasterLogic, CreateNamesWhoNeverAnswersAndLeavesNothing) {
  Register("a/0", 1);
  Register("a/1", 2);
  workers_[2].confirms = false;
  Answer<v1::CreateSessionResponse> answer;
  Create({}, answer);
  Advance(9s);
  EXPECT_THAT(log_.text(), testing::Not(HasSubstr("still waits")));
  Advance(16s);
  EXPECT_THAT(log_.text(),
              testing::ContainsRegex("(.*\"s\" still waits for /job:a/replica:0/task:1\n){2}"));
  EXPECT_THAT(answer, Optional(Fails(kDeadlineExceeded, "no answer from /job:a/replica:0/task:1")));
  EXPECT_EQ(sessions_.Describe().sessions_size(), 0);
  EXPECT_TRUE(workers_[1].memberships.empty());
}

TEST_F(MasterLogic, FiltersChooseWorkersAndTheirDevices) {
  Register("a/0", 1);
  Register("gpu/0", 2);
  Answer<v1::CreateSessionResponse> answer;
  Create({"/gpu:*"}, answer);
  Advance(200ms);
  ASSERT_THAT(answer, Optional(Fails(kOk)));
  v1::ListDevicesRequest request;
  request.set_session("s");
  EXPECT_THAT(Must(sessions_.ListDevices(request)).devices(),
              testing::ElementsAre("/job:gpu/replica:0/task:0/device:GPU:0"));
}

TEST_F(MasterLogic, BadFilterIsAnError) {
  Answer<v1::CreateSessionResponse> answer;
  Create({"/bar:3"}, answer);
  EXPECT_THAT(answer, Optional(Fails(kInvalidArgument, "bar:3")));
}

TEST_F(MasterLogic, UnheldSessionIsCollectedAndALostNotificationIsSentAgain) {
  Register("a/0", 1);
  Answer<v1::CreateSessionResponse> answer;
  Create({}, answer);
  Advance(59s);
  EXPECT_EQ(sessions_.Describe().sessions_size(), 1);
  workers_[1].confirms = false;
  Advance(2s);
  EXPECT_EQ(sessions_.Describe().sessions_size(), 0);
  EXPECT_THAT(log_.text(), HasSubstr("--session-lease"));
  workers_[1].confirms = true;
  Advance(100ms);
  EXPECT_THAT(workers_[1].memberships.begin()->second.ended(), HasSubstr("collected"));
}

TEST_F(MasterLogic, LateWorkerIsNamedInAWarningAndTheOthersAreStillWatched) {
  for (int i = 1; i <= 3; ++i) Register(absl::StrCat("a/", i), i);
  workers_[1].beats = false;
  Advance(3s);
  EXPECT_THAT(log_.text(), HasSubstr("task:1 is missing its heartbeats"));
  EXPECT_THAT(log_.text(), testing::Not(HasSubstr("task:2 is missing")));
  workers_[2].beats = false;
  Advance(6s);
  EXPECT_THAT(registry_.List(), testing::ElementsAre(registry_.Find(3)));
}

TEST_F(MasterLogic, WorkerOfAnotherProtocolIsRefusedByName) {
  protocol_ = 7;
  Answer<v1::RegisterResponse> answer;
  Register("a/0", 1, Into(answer));
  EXPECT_THAT(answer, Optional(Fails(kFailedPrecondition, "a/0", "protocol 7", "speaks 3")));
  EXPECT_THAT(log_.text(), HasSubstr("\"a/0\" speaks control protocol 7"));
}

TEST_F(MasterLogic, OnlyAPortThatListenedAndNowRefusesProvesADeath) {
  for (int i = 1; i <= 3; ++i) Register(absl::StrCat("a/", i), i);
  Advance(50ms);
  ASSERT_EQ(registry_.TakeDueProbes(now_).size(), 3);
  registry_.OnProbed(1, WorkerRegistry::Port::kListens);
  registry_.OnProbed(2, WorkerRegistry::Port::kListens);
  registry_.OnProbed(3, WorkerRegistry::Port::kRefuses);  // The master cannot reach this one.
  Advance(100ms);
  EXPECT_THAT(registry_.TakeDueProbes(now_), testing::IsEmpty());
  for (int i = 1; i <= 3; ++i) registry_.OnHeartbeatDropped(CallerOf(i));
  Advance(100ms);
  EXPECT_EQ(registry_.TakeDueProbes(now_).size(), 2);
  registry_.OnProbed(1, WorkerRegistry::Port::kRefuses);
  registry_.OnProbed(2, WorkerRegistry::Port::kListens);
  EXPECT_THAT(registry_.List(), testing::ElementsAre(registry_.Find(2), registry_.Find(3)));
  Advance(10s);
  EXPECT_THAT(registry_.TakeDueProbes(now_), testing::ElementsAre(&registry_.Find(3)->worker));
}

TEST_F(MasterLogic, JoinsThatWaitForAClusterShareOneCreationAndMayGoAway) {
  v1::JoinSessionRequest request;
  request.set_name("s");
  for (int i = 1; i <= 5; ++i) {
    v1::ClusterTask& task = *request.mutable_config()->add_cluster();
    task.set_name(absl::StrCat("/job:ps/replica:0/task:", i));
    task.set_worker(absl::StrCat("/job:a/replica:0/task:", i));
  }
  const std::stop_source creator;
  std::map<int, Answer<v1::JoinSessionResponse>> answers;
  for (int i = 1; i <= 4; ++i) {
    Register(absl::StrCat("a/", i), i);
    *request.mutable_caller() = CallerOf(i);
    request.set_member_id(100 + i);
    sessions_.Join(
        request,
        {now_, i == 2 ? now_ + 1s : kNever, true, i == 1 ? creator.get_token() : std::stop_token()},
        Into(answers[i]));
  }
  Advance(2s);
  EXPECT_THAT(answers[2].value(), Fails(kDeadlineExceeded, "/job:a/replica:0/task:5"));
  creator.request_stop();
  Register("a/5", 5);
  Advance(2s);
  EXPECT_THAT(answers[1].value(), Fails(kCancelled));
  for (int i : {3, 4}) EXPECT_OK(answers[i].value());
  EXPECT_FALSE(Must(table_.Find("s"))->FindByIncarnation(1)->stored.holds());
}

TEST_F(MasterLogic, RegistrationWhoseCallerHasGoneDoesNotTakeTheName) {
  Register("a/0", 1);
  workers_[1].beats = false;
  const std::stop_source gone;
  dropped_ = gone.get_token();
  Register("a/0", 2);
  dropped_ = {};
  Register("a/0", 3);
  gone.request_stop();
  Advance(6s);
  EXPECT_NE(registry_.Find(3), nullptr);
}

TEST_F(MasterLogic, VersionFromAnEarlierMasterIsNoBaseForChanges) {
  Register("a/0", 1);
  workers_[1].confirms = false;
  Join(1);
  v1::Standing standing;
  standing.set_member_id(101);
  standing.set_version(1);
  SessionRecord record = *Must(table_.Find("s"));
  for (bool inherited : {true, false}) {
    standing.set_inherited(inherited);
    record.Acknowledge(standing);
    EXPECT_EQ(record.ComposeFor(101).extent() == v1::SessionUpdate::WHOLE, inherited);
  }
}

TEST_F(MasterLogic, StrangerOnAnInsecureMasterCannotShutAWorkerDown) {
  Register("a/0", 1);
  v1::ShutdownWorkersRequest request;
  request.add_names("a/0");
  Answer<v1::ShutdownWorkersResponse> answer;
  ShutdownCoordinator(registry_).ShutdownWorkers(request, {now_, kNever, /*authorised=*/false},
                                                 Into(answer));
  EXPECT_THAT(answer.value(), Fails(kPermissionDenied, "loopback"));
  EXPECT_FALSE(registry_.Find(1)->dismissed);
}

TEST_F(MasterLogic, NobodyCanCallAsAnotherWorker) {
  Register("a/0", 1);
  v1::HeartbeatRequest heartbeat;
  *heartbeat.mutable_caller() = CallerOf(2);
  heartbeat.mutable_caller()->set_incarnation(1);
  Answer<v1::HeartbeatResponse> answer;
  registry_.Heartbeat(heartbeat, {now_}, Into(answer));
  EXPECT_THAT(answer, Optional(Fails(kPermissionDenied)));
  registry_.Unregister(heartbeat.caller());
  EXPECT_NE(registry_.Find(1), nullptr);
}

TEST_F(MasterLogic, MembersAreToldOnlyWhatTheyNeedAndEachLinkHasItsOwnSecret) {
  for (int i = 1; i <= 3; ++i) Register(absl::StrCat("a/", i), i);
  Answer<v1::CreateSessionResponse> answer;
  Create({}, answer);
  Advance(200ms);
  const auto view = [&](int i) { return workers_[i].memberships.begin()->second.session(); };
  ASSERT_EQ(view(1).members_size(), 1);
  EXPECT_EQ(view(1).members(0).link_secret(), "");

  Join(1);
  Join(2);
  std::set<std::string> secrets;
  for (int i : {1, 2}) {
    const v1::SessionUpdate update = view(i);
    for (const v1::Member& member : update.members()) secrets.insert(member.link_secret());
  }
  EXPECT_EQ(secrets.size(), 6);

  Register("a/4", 4);
  Join(4);
  ASSERT_EQ(view(1).members_size(), 1);
  EXPECT_EQ(view(1).members(0).link_secret(), LinkSecret(CallerOf(4).key(), 1));
  EXPECT_EQ(view(3).version(), 1);
  EXPECT_EQ(view(4).members_size(), 4);
}

TEST_F(MasterLogic, ResetNamesAWorkerThatDiesDuringIt) {
  Register("a/0", 1);
  Register("a/1", 2);
  workers_[2].beats = false;
  Answer<v1::ResetResponse> answer;
  sessions_.Reset({}, {now_}, Into(answer));
  Advance(6s);
  EXPECT_THAT(answer, Optional(Fails(kDeadlineExceeded, "no answer from /job:a/replica:0/task:1")));
  EXPECT_NE(registry_.Find(1), nullptr);
}

class Requests : public testing::Test {
 protected:
  // Each execution answers with the next version.
  absl::StatusOr<uint64_t> Call(uint64_t id, const std::string& name = "s", size_t padding = 0) {
    v1::CreateSessionRequest request;
    request.set_request_id(id);
    request.set_name(name);
    Answer<v1::CreateSessionResponse> answer;
    if (const auto reply = log_.Admit(request, Into(answer))) {
      v1::CreateSessionResponse response;
      response.mutable_session()->set_version(++executions_);
      response.mutable_session()->set_name(std::string(padding, 'x'));
      reply(response);
    }
    FERRY_RETURN_IF_ERROR(answer.value().status());
    return answer.value()->session().version();
  }

  RequestLog log_;
  uint64_t executions_ = 0;
};

TEST_F(Requests, RepeatGetsTheFirstAnswerWithinTheWindowAndZeroIsExempt) {
  for (uint64_t id = 1; id <= 10'000; ++id) ASSERT_OK(Call(id));
  EXPECT_EQ(Must(Call(1)), 1);
  EXPECT_THAT(Call(1, "another"), Fails(kAborted, "another request"));
  EXPECT_EQ(Must(Call(0)), 10'001);
  EXPECT_EQ(Must(Call(0)), 10'002);
  ASSERT_OK(Call(10'001));
  EXPECT_EQ(Must(Call(2)), 2);
  EXPECT_EQ(Must(Call(1)), 10'004);
}

TEST_F(Requests, RepeatIsAbortedOnceLargeAnswersHaveDisplacedItsOwn) {
  for (uint64_t id = 1; id <= 20; ++id) ASSERT_OK(Call(id, "s", 1 << 20));
  EXPECT_THAT(Call(1), Fails(kAborted, "executed already"));
  EXPECT_EQ(Must(Call(20)), 20);
}

TEST_F(Requests, RepeatOfOneUnderWayWaitsForItsAnswer) {
  v1::CloseSessionRequest request;
  request.set_request_id(5);
  Answer<v1::CloseSessionResponse> first;
  Answer<v1::CloseSessionResponse> second;
  const auto reply = log_.Admit(request, Into(first));
  EXPECT_FALSE(log_.Admit(request, Into(second)));
  reply(absl::NotFoundError("gone"));
  EXPECT_THAT(first, Optional(Fails(kNotFound)));
  EXPECT_THAT(second, Optional(Fails(kNotFound)));
}

}  // namespace
}  // namespace tensorferry
