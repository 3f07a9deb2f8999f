// The roster and the session table, under a clock that the test moves.

#include "control/session_table.h"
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

class MasterLogic : public testing::Test {
 protected:
  struct FakeWorker {
    bool answers_news = true;
    bool beats = true;
    bool waiting = false;
    uint64_t seen_news = 0;
    std::map<uint64_t, v1::MemberNews> memberships;
  };

  void Register(
      const std::string& name, uint64_t incarnation,
      const Reply<v1::RegisterResponse>& reply = [](const auto&) {}) {
    v1::RegisterRequest request;
    request.mutable_worker()->set_name(name);
    request.mutable_worker()->set_incarnation(incarnation);
    request.mutable_worker()->set_link_secret(42);
    request.mutable_worker()->add_devices("/device:CPU:0");
    if (name.starts_with("gpu")) request.mutable_worker()->add_devices("/device:GPU:0");
    roster_.Register(request, {now_}, reply);
    workers_[incarnation];
  }

  void Advance(Nanos span) {
    for (const Instant end = now_ + span; now_ < end;) {
      for (auto& [incarnation, worker] : workers_) {
        if (worker.beats && !worker.waiting) Beat(incarnation, worker);
      }
      now_ += 50ms;
      sessions_.Tick(now_);
      roster_.Tick(now_);
    }
  }

  void Create(const std::vector<std::string>& filters, Answer<v1::CreateSessionResponse>& answer) {
    v1::CreateSessionRequest request;
    request.set_name("s");
    request.mutable_config()->mutable_filters()->Add(filters.begin(), filters.end());
    sessions_.Create(request, {now_, now_ + 25s}, Into(answer));
  }

  LogCapture log_;
  Instant now_;
  std::map<uint64_t, FakeWorker> workers_;
  Roster roster_{1s, 5, [this](const v1::Worker& worker, bool died, const std::string& reason) {
                   sessions_.RemoveWorker(worker.incarnation(), died, reason);
                 }};
  SessionTable sessions_{roster_, 60s};

 private:
  void Beat(uint64_t incarnation, FakeWorker& worker) {
    v1::HeartbeatRequest request;
    request.set_incarnation(incarnation);
    request.set_seen_news(worker.seen_news);
    worker.waiting = true;
    roster_.Heartbeat(request, now_,
                      [&worker](const absl::StatusOr<v1::HeartbeatResponse>& response) {
                        worker.waiting = false;
                        if (!response.ok() || !worker.answers_news) return;
                        worker.seen_news = response->news();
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
  EXPECT_OK(roster_.Find(2));
  Advance(100ms);
  EXPECT_THAT(roster_.Find(2), Fails(kNotFound));
  EXPECT_THAT(log_.text(),
              HasSubstr("/job:a/replica:0/task:1 is gone: it sent no heartbeat for 5s"));
  Advance(60s);
  EXPECT_OK(roster_.Find(1));
}

TEST_F(MasterLogic, MasterThatWasItselfStoppedBlamesNobody) {
  Register("a/0", 1);
  Advance(1s);
  roster_.Tick(now_ += 60s);
  EXPECT_OK(roster_.Find(1));
}

TEST_F(MasterLogic, NameInUseWaitsOneTimeoutForItsHolder) {
  Register("a/0", 1);
  Answer<v1::RegisterResponse> refused;
  Register("/job:a/task:0", 2, Into(refused));
  Advance(4900ms);
  EXPECT_FALSE(refused.has_value());
  Advance(100ms);
  EXPECT_THAT(refused, Optional(Fails(kAlreadyExists, "/job:a/replica:0/task:0")));

  workers_[1].beats = false;
  Answer<v1::RegisterResponse> granted;
  Register("a/0", 3, Into(granted));
  Advance(5s);
  EXPECT_THAT(granted, Optional(Fails(kOk)));
}

TEST_F(MasterLogic, CreateNamesWhoNeverAnswersAndLeavesNothing) {
  Register("a/0", 1);
  Register("a/1", 2);
  workers_[2].answers_news = false;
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
  // Only members learn the secret that opens a link.
  EXPECT_EQ(workers_[2].memberships.begin()->second.session().members(0).worker().link_secret(),
            42);
  EXPECT_EQ(answer.value()->session().members(0).worker().link_secret(), 0);
  EXPECT_EQ(sessions_.Describe().workers(0).link_secret(), 0);
}

TEST_F(MasterLogic, BadFilterIsAnError) {
  Answer<v1::CreateSessionResponse> answer;
  Create({"/bar:3"}, answer);
  EXPECT_THAT(answer, Optional(Fails(kInvalidArgument, "bar:3")));
}

TEST_F(MasterLogic, UnheldSessionIsCollectedAndLostNewsIsSentAgain) {
  Register("a/0", 1);
  Answer<v1::CreateSessionResponse> answer;
  Create({}, answer);
  Advance(59s);
  EXPECT_EQ(sessions_.Describe().sessions_size(), 1);
  workers_[1].answers_news = false;
  Advance(2s);
  EXPECT_EQ(sessions_.Describe().sessions_size(), 0);
  EXPECT_THAT(log_.text(), HasSubstr("--session-lease"));
  workers_[1].answers_news = true;
  Advance(100ms);
  EXPECT_THAT(workers_[1].memberships.begin()->second.ended(), HasSubstr("collected"));
}

}  // namespace
}  // namespace tensorferry
