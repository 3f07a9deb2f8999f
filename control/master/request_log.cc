#include "control/master/request_log.h"

namespace tensorferry {

bool RequestLog::Begin(uint64_t id, uint64_t fingerprint, Reply<std::string> reply) {
  const auto [found, is_new] = entries_.try_emplace(id, Entry{fingerprint, std::nullopt, {}});
  Entry& entry = found->second;
  if (entry.fingerprint != fingerprint) {
    reply(Error(absl::StatusCode::kAborted, "the id ", id, " belongs to another request"));
  } else if (entry.answer) {
    reply(*entry.answer);
  } else {
    entry.waiting.push_back(std::move(reply));
  }
  return is_new;
}

void RequestLog::End(uint64_t id, const Answer& answer) {
  Entry& entry = entries_.at(id);
  const std::vector<Reply<std::string>> waiting = std::move(entry.waiting);
  entry.answer = answer;
  answered_.push_back(id);
  if (answer.ok()) answer_bytes_ += answer->size();
  while (answer_bytes_ > kMaxAnswerBytes || answered_.size() - forgotten_ > kWindow) {
    Answer& oldest = *entries_.at(answered_[forgotten_++]).answer;
    if (!oldest.ok() || oldest->empty()) continue;
    answer_bytes_ -= oldest->size();
    oldest = Forgotten();
  }
  if (answered_.size() > kWindow) {
    entries_.erase(answered_.front());
    answered_.pop_front();
    --forgotten_;
  }
  for (const Reply<std::string>& reply : waiting) reply(answer);
}

void RequestLog::Restore(const v1::StoredRequest& receipt) {
  if (!Begin(receipt.id(), receipt.fingerprint(), [](const Answer&) {})) return;
  End(receipt.id(), receipt.has_response() ? Answer(receipt.response()) : Forgotten());
}

}  // namespace tensorferry
