#include "control/roster.h"

#include <algorithm>

#include "absl/strings/str_join.h"

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

constexpr Nanos kLogSilenceEvery = std::chrono::seconds(10);

int64_t Milliseconds(Nanos span) {
  return std::chrono::ceil<std::chrono::milliseconds>(span).count();
}

absl::Status Stopping() { return absl::UnavailableError("the master is stopping"); }

}  // namespace

std::string ListNames(const std::vector<std::string>& names) {
  const auto shown = static_cast<ptrdiff_t>(std::min<size_t>(names.size(), 16));
  std::string text = absl::StrJoin(names.begin(), names.begin() + shown, ", ");
  if (std::ssize(names) > shown)
    absl::StrAppend(&text, " and ", std::ssize(names) - shown, " more");
  return text;
}

void Roster::Register(const v1::RegisterRequest& request, CallTimes times,
                      Reply<v1::RegisterResponse> reply) {
  const absl::StatusOr<WorkerName> name = WorkerName::Parse(request.worker().name());
  if (!name.ok()) return reply(name.status());
  for (const std::string& device : request.worker().devices()) {
    if (const auto parsed = DeviceName::Parse(device); !parsed.ok()) return reply(parsed.status());
  }
  const auto known = records_.find(request.worker().incarnation());
  if (request.worker().incarnation() == 0 ||
      (known != records_.end() && known->second.name != *name)) {
    return reply(Invalid("a worker needs a random incarnation of its own"));
  }
  Claim claim{request.worker(), *name, std::min(times.deadline, times.now + timeout_),
              std::move(reply)};
  claim.worker.set_name(name->ToString());
  if (!Settle(claim, times.now)) claims_.push_back(std::move(claim));
}

bool Roster::Settle(const Claim& claim, Instant now) {
  const uint64_t incarnation = claim.worker.incarnation();
  const uint64_t holder = by_name_.try_emplace(claim.name, incarnation).first->second;
  if (holder != incarnation) {
    if (now < claim.deadline) return false;
    claim.reply(Error(absl::StatusCode::kAlreadyExists, "the name ", claim.worker.name(),
                      " is in use by the worker at ", records_.at(holder).worker.address()));
    return true;
  }
  Record& record = records_[incarnation];
  record.worker = claim.worker;
  record.name = claim.name;
  record.heard = now;
  Log(LogLevel::kInfo, claim.worker.name(), " registered from ", claim.worker.address());
  v1::RegisterResponse response;
  response.set_heartbeat_interval_ms(Milliseconds(interval_));
  response.set_heartbeat_timeout_ms(Milliseconds(timeout_));
  claim.reply(response);
  return true;
}

void Roster::Unregister(uint64_t incarnation) {
  if (records_.contains(incarnation)) Remove(incarnation, /*died=*/false, "it has stopped");
}

void Roster::Remove(uint64_t incarnation, bool died, const std::string& reason) {
  Record record = std::move(records_.extract(incarnation).mapped());
  by_name_.erase(record.name);
  Log(died ? LogLevel::kWarning : LogLevel::kInfo, record.worker.name(), " is gone: ", reason);
  if (record.waiting_heartbeat) record.waiting_heartbeat(Find(incarnation).status());
  on_removed_(record.worker, died, reason);
  for (auto& [news, confirmation] : record.confirmations) {
    if (died) confirmation->died.push_back(record.worker.name());
    Confirm(*confirmation, incarnation);
  }
}

absl::StatusOr<const v1::Worker*> Roster::Find(uint64_t incarnation) const {
  if (auto found = records_.find(incarnation); found != records_.end())
    return &found->second.worker;
  return absl::NotFoundError(
      "the master does not know this worker: it missed its heartbeats, or the master restarted");
}

std::vector<const v1::Worker*> Roster::List() const {
  std::vector<const v1::Worker*> workers;
  workers.reserve(by_name_.size());
  for (const auto& [name, incarnation] : by_name_)
    workers.push_back(&records_.at(incarnation).worker);
  return workers;
}

void Roster::Heartbeat(const v1::HeartbeatRequest& request, Instant now,
                       Reply<v1::HeartbeatResponse> reply) {
  const auto found = records_.find(request.incarnation());
  if (found == records_.end()) return reply(Find(request.incarnation()).status());
  Record& record = found->second;
  Answer(record);  // One that its caller has given up on.
  record.heard = now;
  record.waiting_heartbeat = std::move(reply);
  record.seen_news = std::clamp(request.seen_news(), record.seen_news, record.news);
  std::erase_if(record.unconfirmed,
                [&](const auto& entry) { return entry.second.first <= record.seen_news; });
  while (!record.confirmations.empty() && record.confirmations.begin()->first <= record.seen_news) {
    Confirm(*record.confirmations.extract(record.confirmations.begin()).mapped(), found->first);
  }
  if (record.news > record.seen_news) Answer(record);
}

void Roster::Answer(Record& record) {
  if (!record.waiting_heartbeat) return;
  v1::HeartbeatResponse response;
  response.set_news(record.news);
  for (const auto& [member_id, entry] : record.unconfirmed) {
    v1::MemberNews& change = *response.add_changes();
    change.set_member_id(member_id);
    if (const auto* reason = std::get_if<std::string>(&entry.second)) {
      change.set_ended(*reason);
    } else {
      *change.mutable_session() = *std::get<0>(entry.second);
    }
  }
  std::exchange(record.waiting_heartbeat, nullptr)(std::move(response));
}

void Roster::Tell(uint64_t incarnation, uint64_t member_id, MemberState state) {
  const auto found = records_.find(incarnation);
  if (found == records_.end()) return;
  found->second.unconfirmed[member_id] = {found->second.news + 1, std::move(state)};
  Poke(incarnation);
}

void Roster::Poke(uint64_t incarnation) {
  Record& record = records_.at(incarnation);
  ++record.news;
  Answer(record);
}

void Roster::AwaitConfirmation(const std::vector<uint64_t>& incarnations, std::string purpose,
                               CallTimes times, OnConfirmed done) {
  const auto confirmation = std::make_shared<Confirmation>(Confirmation{
      {}, {}, std::move(purpose), times.deadline, times.now + kLogSilenceEvery, std::move(done)});
  for (uint64_t incarnation : incarnations) {
    const auto found = records_.find(incarnation);
    if (found == records_.end() || found->second.seen_news == found->second.news) continue;
    confirmation->pending.emplace(incarnation, found->second.worker.name());
    found->second.confirmations.emplace(found->second.news, confirmation);
  }
  if (confirmation->pending.empty()) return Conclude(*confirmation);
  confirmations_.push_back(confirmation);
}

void Roster::Confirm(Confirmation& confirmation, uint64_t incarnation) {
  confirmation.pending.erase(incarnation);
  if (confirmation.pending.empty()) Conclude(confirmation);
}

void Roster::Conclude(Confirmation& confirmation) {
  if (const OnConfirmed done = std::exchange(confirmation.done, nullptr))
    done(Silent(confirmation));
}

std::vector<std::string> Roster::Silent(const Confirmation& confirmation) {
  std::vector<std::string> names = confirmation.died;
  for (const auto& [incarnation, name] : confirmation.pending) names.push_back(name);
  std::sort(names.begin(), names.end());
  return names;
}

void Roster::Tick(Instant now) {
  // While the master itself was stopped, no worker could be heard.
  const Nanos gap = now - last_tick_.value_or(now);
  last_tick_ = now;
  std::vector<uint64_t> dead;
  for (auto& [incarnation, record] : records_) {
    if (now - record.heard >= interval_) Answer(record);
    if (gap > interval_) record.heard = std::min(now, record.heard + gap);
    if (now - record.heard >= timeout_) dead.push_back(incarnation);
  }
  for (uint64_t incarnation : dead) {
    Remove(incarnation, /*died=*/true,
           absl::StrCat("it sent no heartbeat for ",
                        absl::FormatDuration(absl::FromChrono(timeout_))));
  }
  claims_.remove_if([&](const Claim& claim) { return Settle(claim, now); });

  for (const std::shared_ptr<Confirmation>& confirmation : confirmations_) {
    if (now >= confirmation->deadline) Conclude(*confirmation);
    if (!confirmation->done || now < confirmation->next_log) continue;
    confirmation->next_log = now + kLogSilenceEvery;
    Log(LogLevel::kWarning, confirmation->purpose, " still waits for ",
        ListNames(Silent(*confirmation)));
  }
  confirmations_.remove_if([](const auto& confirmation) { return !confirmation->done; });
}

void Roster::Shutdown() {
  for (const Claim& claim : std::exchange(claims_, {})) claim.reply(Stopping());
  for (; !confirmations_.empty(); confirmations_.pop_front()) Conclude(*confirmations_.front());
  for (auto& [incarnation, record] : records_) {
    if (record.waiting_heartbeat) std::exchange(record.waiting_heartbeat, nullptr)(Stopping());
  }
}

}  // namespace tensorferry
