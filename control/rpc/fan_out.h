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

// Sends `request` on all channels at once, and blocks until each has answered or failed. `start` is
// a stub's Async method.
template <typename Stub, typename Request, typename Response>
std::vector<TimedAnswer<Response>> FanOut(
    const std::vector<RpcChannel>& channels, const Trust& trust, Instant deadline,
    std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> (Stub::*start)(
        grpc::ClientContext*, const Request&, grpc::CompletionQueue*),
    const Request& request) {
  struct Call {
    std::unique_ptr<Stub> stub;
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
    call.stub = std::make_unique<Stub>(channels[i].channel);
    trust.Sign(call.context);
    SetDeadline(call.context, deadline);
    answers[i].asked_at = Now();
    ((*call.stub).*start)(&call.context, request, &queue)
        ->Finish(&call.response, &call.status, &call);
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
