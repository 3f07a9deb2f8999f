#pragma once

#include <vector>

#include "control/rpc/rpc_channel.h"

namespace tensorferry {

template <typename Response>
struct TimedAnswer {
  absl::StatusOr<Response> response;
  Instant asked_at;
  Instant answered_at;
};

// Makes a call on each channel at once. start(i, context, queue) begins each, and returns its
// reader.
template <typename Response, typename Start>
std::vector<TimedAnswer<Response>> FanOut(const std::vector<RpcChannel>& channels,
                                          const Trust& trust, Instant deadline, Start start) {
  struct Call {
    grpc::ClientContext context;
    Response response;
    grpc::Status status;
  };
  const size_t count = channels.size();
  grpc::CompletionQueue queue;
  std::vector<Call> calls(count);
  std::vector<TimedAnswer<Response>> answers(count);
  for (size_t i = 0; i < count; ++i) {
    Call& call = calls[i];
    trust.Sign(call.context);
    SetDeadline(call.context, deadline);
    answers[i].asked_at = Now();
    start(i, &call.context, &queue)->Finish(&call.response, &call.status, &call);
  }
  queue.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue.Next(&tag, &ok);) {
    Call& call = *static_cast<Call*>(tag);
    TimedAnswer<Response>& answer = answers[&call - calls.data()];
    answer.answered_at = Now();
    answer.response = std::move(call.response);
    if (!call.status.ok()) answer.response = channels[&call - calls.data()].Explain(call.status);
  }
  return answers;
}

}  // namespace tensorferry
