#include "dataplane/link/probe_queue.h"

namespace tensorferry {

ProbeQueue::Ticket ProbeQueue::Enter(Nanos longest, std::function<void()> start) {
  const auto turn = waiting_.insert(waiting_.end(), {std::move(start), longest, kNever, &waiting_});
  timer_.Set(Now());
  return Ticket([this, turn]() REQUIRES_ENGINE {
    turn->list->erase(turn);
    timer_.Set(waiting_.empty() ? kNever : Now());
  });
}

void ProbeQueue::NoteSuccess() {
  if (!waiting_.empty() || !overdue_.empty()) busy_at_ = Now();
}

// One in each poll, so that the transports and other links have their turns in between.
void ProbeQueue::Admit() {
  const auto move_first = [](std::list<Turn>& from, std::list<Turn>& to) -> Turn& {
    to.splice(to.end(), from, from.begin());
    to.back().list = &to;
    return to.back();
  };
  if (waiting_.empty()) return;
  if (running_.size() == kMaxRunning) {
    if (Now() < running_.front().ends) return timer_.Set(running_.front().ends);
    move_first(running_, overdue_);
  }
  Turn& turn = move_first(waiting_, running_);
  turn.ends = Now() + turn.longest;
  if (!waiting_.empty()) timer_.Set(Now());
  std::exchange(turn.start, nullptr)();
}

}  // namespace tensorferry
