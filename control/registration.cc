#include "control/registration.h"

#include <pthread.h>

#include "base/log.h"
#include "base/status.h"
#include "base/system.h"
#include "base/text.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

constexpr Nanos kRetryAfter = 100ms;
constexpr Nanos kFarewellTimeout = 1s;

}  // namespace

template <typename Request>
auto Registration::CallWithLeavings(Request request, const Patience& patience) {
  request.set_incarnation(self_.incarnation());
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [member_id, reason] : unconfirmed_leavings_) {
      v1::Leaving& leaving = *request.add_left();
      leaving.set_member_id(member_id);
      leaving.set_reason(reason);
    }
  }
  auto response = master_.Call(request, patience);
  if (response.ok()) {
    const std::lock_guard lock(mutex_);
    for (const v1::Leaving& leaving : request.left())
      unconfirmed_leavings_.erase(leaving.member_id());
  }
  return response;
}

absl::Status Registration::Start(const Patience& patience) {
  absl::Status status = Register(patience);
  while (absl::IsUnavailable(status) && patience.Pause(kRetryAfter)) status = Register(patience);
  if (status.ok()) thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
  return status;
}

absl::Status Registration::Register(const Patience& patience) {
  v1::RegisterRequest request;
  *request.mutable_worker() = self_;
  FERRY_ASSIGN_OR_RETURN(const v1::RegisterResponse response, master_.Call(request, patience));
  heartbeat_timeout_ = std::chrono::milliseconds(response.heartbeat_timeout_ms());
  seen_news_ = 0;
  listener_.OnRegistered(heartbeat_timeout_);
  return absl::OkStatus();
}

void Registration::Run(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "ferry-heartbeat");
  bool registered = true;
  bool in_touch = true;
  while (!stop.stop_requested()) {
    const absl::Status status =
        registered ? Beat(stop) : Register({Now() + 2 * heartbeat_timeout_, stop});
    if (registered && absl::IsNotFound(status)) {
      Log(LogLevel::kWarning, self_.name(), " registers again: ", status.message());
      listener_.OnForgotten(absl::AbortedError(status.message()));
      registered = false;
      continue;
    }
    if (std::exchange(in_touch, status.ok()) && !status.ok() && !stop.stop_requested()) {
      Log(LogLevel::kInfo, self_.name(), " keeps trying: ", status.message());
    }
    if (status.ok()) {
      registered = true;
    } else {
      Patience{.cancel = stop}.Pause(kRetryAfter);
    }
  }
}

absl::Status Registration::Beat(const std::stop_token& stop) {
  v1::HeartbeatRequest request;
  request.set_seen_news(seen_news_);
  FERRY_ASSIGN_OR_RETURN(const v1::HeartbeatResponse response,
                         CallWithLeavings(request, {Now() + heartbeat_timeout_, stop}));
  for (const v1::MemberNews& news : response.changes()) listener_.OnMemberNews(news);
  seen_news_ = response.news();
  return absl::OkStatus();
}

void Registration::Stop() {
  if (!thread_.joinable()) return;
  thread_.request_stop();
  thread_.join();
  v1::UnregisterRequest request;
  request.set_incarnation(self_.incarnation());
  // Without it the master notices the missing heartbeats.
  master_.Call(request, {Now() + kFarewellTimeout}).IgnoreError();
}

absl::StatusOr<uint64_t> Registration::Join(const std::string& session,
                                            const v1::SessionConfig& config,
                                            const Patience& patience) {
  v1::JoinSessionRequest request;
  request.set_name(session);
  request.set_member_id(RandomId());
  *request.mutable_config() = config;
  while (true) {
    const auto response = CallWithLeavings(request, patience);
    if (response.ok()) return response->member_id();
    // NOT_FOUND lasts until the heartbeat thread has registered again.
    const bool passing =
        absl::IsUnavailable(response.status()) || absl::IsNotFound(response.status());
    if (passing && patience.Pause(kRetryAfter)) continue;
    NoteLeaving(request.member_id(), "it gave up joining");  // In case the call took effect.
    return response.status();
  }
}

void Registration::NoteLeaving(uint64_t member_id, const std::string& reason) {
  constexpr size_t kLongestReason = 512;
  const std::lock_guard lock(mutex_);
  unconfirmed_leavings_.emplace(member_id, Printable(reason.substr(0, kLongestReason)));
}

void Registration::Leave(uint64_t member_id, const std::string& reason) {
  NoteLeaving(member_id, reason);
  CallWithLeavings(v1::LeaveSessionRequest(), {Now() + kFarewellTimeout}).IgnoreError();
}

}  // namespace tensorferry
