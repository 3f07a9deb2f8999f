#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "control/rpc/rpc_target.h"

namespace tensorferry {

template <typename Response>
struct TimedAnswer {
  absl::StatusOr<Response> response;
  Instant asked_at;
  Instant answered_at;
};

// Sends `request` to all targets at once, and blocks until each has answered or failed. `start` is
// a stub's Async method.
template <typename Stub, typename Request, typename Response>
std::vector<TimedAnswer<Response>> FanOut(
    const std::vector<std::shared_ptr<RpcTarget>>& targets, const Trust& trust, Instant deadline,
    std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> (Stub::*start)(
        grpc::ClientContext*, const Request&, grpc::CompletionQueue*),
    const Request& request) {
  struct Call {
    std::optional<LookupAlarm> lookup;
    RpcChannel channel;
    std::unique_ptr<Stub> stub;  // Null until the call has started.
    grpc::ClientContext context;
    Response response;
    grpc::Status status;
  };
  const size_t count = targets.size();
  grpc::CompletionQueue queue;
  std::vector<Call> calls(count);
  std::vector<TimedAnswer<Response>> answers(count);
  size_t unanswered = count;
  const auto ask = [&](size_t i) {
    absl::StatusOr<RpcChannel> channel = targets[i]->Channel();
    if (!channel.ok()) {
      answers[i].response = channel.status();
      --unanswered;
      return;
    }
    Call& call = calls[i];
    call.channel = *std::move(channel);
    call.stub = std::make_unique<Stub>(call.channel.channel);
    trust.Sign(call.context);
    SetDeadline(call.context, deadline);
    answers[i].asked_at = Now();
    ((*call.stub).*start)(&call.context, request, &queue)
        ->Finish(&call.response, &call.status, &call);
  };
  for (size_t i = 0; i < count; ++i) {
    if (const WaitLimit lookup = targets[i]->Refresh(); lookup.exhausted()) {
      ask(i);
    } else {
      calls[i].lookup.emplace(lookup, WaitLimit{deadline}, &queue, &calls[i]);
    }
  }
  void* tag = nullptr;
  for (bool ok = false; unanswered > 0 && queue.Next(&tag, &ok);) {
    Call& call = *static_cast<Call*>(tag);
    const size_t i = &call - calls.data();
    if (call.stub == nullptr) {
      ask(i);
      continue;
    }
    --unanswered;
    answers[i].answered_at = Now();
    answers[i].response = std::move(call.response);
    if (!call.status.ok()) answers[i].response = call.channel.Explain(call.status);
  }
  // Only now, since it blocks. It must fail twice: a server that dies meanwhile seems to reject us.
  for (size_t i = 0; i < count; ++i) {
    const auto diagnose = [&] {
      return targets[i]->Diagnose(calls[i].channel, calls[i].status, {deadline});
    };
    if (diagnose().ok()) continue;
    if (absl::Status cause = diagnose(); !cause.ok()) answers[i].response = std::move(cause);
  }
  return answers;
}

}  // namespace tensorferry
