#include "control/master/worker_notifier.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"

namespace tensorferry {

WorkerNotifier::Queue* WorkerNotifier::QueueOf(uint64_t worker) {
  const auto found = queues_.find(worker);
  return found == queues_.end() ? nullptr : &found->second;
}

void WorkerNotifier::RemoveWorker(uint64_t worker, bool died) {
  const Queue queue = std::move(queues_.extract(worker).mapped());
  for (const auto& [sequence, confirmation] : queue.confirmations) {
    if (died) confirmation->died.push_back(queue.name);
    Confirm(*confirmation, worker);
  }
}

void WorkerNotifier::Enqueue(uint64_t worker, Queue& queue, Instant send_at) {
  ++queue.queued;
  queue.send_at = std::min(queue.send_at, send_at);
  if (send_at <= last_tick_) Send(worker, queue);
}

void WorkerNotifier::NotifyChanged(uint64_t worker, uint64_t member_id, Nanos pace) {
  if (Queue* queue = QueueOf(worker)) {
    queue->changes[member_id] = {queue->queued + 1, std::nullopt};
    Enqueue(worker, *queue, queue->changes_sent_at + pace);
  }
}

void WorkerNotifier::NotifyEnded(uint64_t worker, uint64_t member_id, const std::string& reason) {
  if (Queue* queue = QueueOf(worker)) {
    MemberChange& change = queue->changes[member_id];
    change = {queue->queued + 1, change.ended.value_or(reason)};
    Enqueue(worker, *queue);
  }
}

void WorkerNotifier::NotifyReset(uint64_t worker, v1::ResourceReset reset) {
  if (Queue* queue = QueueOf(worker)) queue->resets[queue->queued + 1] = std::move(reset);
  Ping(worker);
}

void WorkerNotifier::NotifyShutdown(uint64_t worker) {
  if (Queue* queue = QueueOf(worker)) queue->shut_down = true;
  Ping(worker);
}

void WorkerNotifier::Ping(uint64_t worker) {
  if (Queue* queue = QueueOf(worker)) Enqueue(worker, *queue);
}

void WorkerNotifier::HoldHeartbeat(uint64_t worker, uint64_t confirmed, Instant now,
                                   Instant answer_by, Reply<v1::HeartbeatResponse> reply) {
  Queue& queue = queues_.at(worker);
  queue.heartbeat = std::move(reply);
  queue.answer_by = answer_by;
  queue.confirmed = std::clamp(confirmed, queue.confirmed, queue.queued);
  std::erase_if(queue.changes,
                [&](const auto& change) { return change.second.sequence <= queue.confirmed; });
  queue.resets.erase(queue.resets.begin(), queue.resets.upper_bound(queue.confirmed));
  while (!queue.confirmations.empty() && queue.confirmations.begin()->first <= queue.confirmed) {
    Confirm(*queue.confirmations.extract(queue.confirmations.begin()).mapped(), worker);
  }
  if (queue.sent > queue.confirmed || queue.send_at <= now) Send(worker, queue);
}

void WorkerNotifier::ReleaseHeartbeat(uint64_t worker, const absl::Status& status) {
  Queue& queue = queues_.at(worker);
  if (const auto reply = std::exchange(queue.heartbeat, nullptr)) {
    v1::HeartbeatResponse response;
    response.set_news(queue.confirmed);
    status.ok() ? reply(std::move(response)) : reply(status);
  }
}

void WorkerNotifier::Send(uint64_t worker, Queue& queue) {
  if (!queue.heartbeat) return;
  if (member_budget_ <= 0 && !queue.changes.empty()) {
    queue.send_at = {};  // The next tick tries again.
    if (last_tick_ >= queue.answer_by) ReleaseHeartbeat(worker);
    return;
  }
  v1::HeartbeatResponse response;
  response.set_news(queue.queued);
  response.set_shut_down(queue.shut_down);
  for (const auto& [member_id, change] : queue.changes) {
    v1::MemberNews& sent = *response.add_changes();
    sent.set_member_id(member_id);
    if (change.ended) {
      sent.set_ended(*change.ended);
    } else {
      *sent.mutable_session() = compose_(worker, member_id);
      member_budget_ -= sent.session().members_size();
    }
  }
  for (const auto& [sequence, reset] : queue.resets) *response.add_resets() = reset;
  if (!queue.changes.empty()) queue.changes_sent_at = last_tick_;
  queue.sent = queue.queued;
  queue.send_at = kNever;
  std::exchange(queue.heartbeat, nullptr)(std::move(response));
}

void WorkerNotifier::SendDue(Instant now, bool master_is_busy) {
  last_tick_ = now;
  member_budget_ = master_is_busy ? kMaxMembersPerTick / 10 : kMaxMembersPerTick;
  for (auto& [worker, queue] : queues_) {
    if (now >= std::min(queue.answer_by, queue.send_at)) Send(worker, queue);
  }
}

void WorkerNotifier::AwaitConfirmation(const std::vector<uint64_t>& workers, std::string purpose,
                                       const RpcContext& rpc, OnConfirmed done) {
  const auto confirmation = std::make_shared<Confirmation>(Confirmation{
      {}, {}, std::move(purpose), rpc.deadline, rpc.now + kLogSilenceEvery, std::move(done)});
  for (uint64_t worker : workers) {
    Queue* queue = QueueOf(worker);
    if (queue == nullptr || queue->confirmed == queue->queued) continue;
    confirmation->pending.insert(worker);
    queue->confirmations.emplace_hint(queue->confirmations.end(), queue->queued, confirmation);
  }
  if (confirmation->pending.empty()) return Conclude(*confirmation);
  confirmations_.push_back(confirmation);
}

void WorkerNotifier::Confirm(Confirmation& confirmation, uint64_t worker) {
  confirmation.pending.erase(worker);
  if (confirmation.pending.empty()) Conclude(confirmation);
}

void WorkerNotifier::Conclude(Confirmation& confirmation) {
  if (const auto done = std::exchange(confirmation.done, nullptr)) done(Silent(confirmation));
}

std::vector<std::string> WorkerNotifier::Silent(const Confirmation& confirmation) {
  std::vector<std::string> names = confirmation.died;
  for (uint64_t worker : confirmation.pending) {
    if (const Queue* queue = QueueOf(worker)) names.push_back(queue->name);
  }
  std::sort(names.begin(), names.end());
  return names;
}

void WorkerNotifier::ExpireConfirmations(Instant now) {
  for (const std::shared_ptr<Confirmation>& confirmation : confirmations_) {
    if (now >= confirmation->deadline) Conclude(*confirmation);
    if (!confirmation->done || now < confirmation->next_log) continue;
    confirmation->next_log = now + kLogSilenceEvery;
    Log(LogLevel::kWarning, confirmation->purpose, " still waits for ",
        ListNames(Silent(*confirmation)));
  }
  confirmations_.remove_if([](const auto& confirmation) { return !confirmation->done; });
}

}  // namespace tensorferry
