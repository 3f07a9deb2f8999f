#include "control/master_client.h"

#include "base/status.h"
#include "control/rpc.h"
#include "proto/services.grpc.pb.h"
#include "tensorferry/options.h"

namespace tensorferry {

using Stub = v1::MasterService::Stub;

class MasterClient::Impl {
 public:
  explicit Impl(const HostPort& master)
      : address_(master.ToString()), stub_(OpenChannel(address_)) {}

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request, const Patience& patience,
                                bool wait_for_master = true) {
    grpc::ClientContext context;
    context.set_wait_for_ready(wait_for_master);
    SetDeadline(context, patience.deadline);
    const std::stop_callback cancel(patience.cancel, [&context] { context.TryCancel(); });
    Response response;
    const grpc::Status status = (stub_.*method)(&context, request, &response);
    if (status.ok()) return response;
    return Explain(status, patience);
  }

 private:
  absl::Status Explain(const grpc::Status& status, const Patience& patience) const {
    if (CameFromServer(status)) return FromGrpc(status);
    if (patience.cancel.stop_requested()) {
      return Error(absl::StatusCode::kCancelled, "cancelled while waiting for the master at ",
                   address_);
    }
    if (status.error_code() == grpc::DEADLINE_EXCEEDED) {
      return Error(absl::StatusCode::kDeadlineExceeded, "the master at ", address_,
                   " did not answer in time; is it running?");
    }
    if (status.error_code() == grpc::UNIMPLEMENTED) {
      return Error(absl::StatusCode::kFailedPrecondition, "the server at ", address_,
                   " is not a Tensorferry master");
    }
    return Error(absl::StatusCode::kUnavailable, "lost the master at ", address_, ": ",
                 FromGrpc(status).message());
  }

  const std::string address_;
  Stub stub_;
};

absl::StatusOr<HostPort> MasterClient::ParseAddress(const std::string& text) {
  absl::StatusOr<HostPort> address = HostPort::Parse(text, kDefaultMasterPort);
  if (!address.ok()) return WithContext("the master's address", address.status());
  if (address->port == 0)
    return Invalid("the master's address needs the port that it bound, not 0");
  return address;
}

MasterClient::MasterClient(const HostPort& master) : impl_(std::make_unique<Impl>(master)) {}

MasterClient::~MasterClient() = default;

absl::StatusOr<v1::RegisterResponse> MasterClient::Call(const v1::RegisterRequest& request,
                                                        const Patience& patience) {
  return impl_->Call(&Stub::Register, request, patience);
}

absl::StatusOr<v1::HeartbeatResponse> MasterClient::Call(const v1::HeartbeatRequest& request,
                                                         const Patience& patience) {
  return impl_->Call(&Stub::Heartbeat, request, patience);
}

absl::StatusOr<v1::JoinSessionResponse> MasterClient::Call(const v1::JoinSessionRequest& request,
                                                           const Patience& patience) {
  return impl_->Call(&Stub::JoinSession, request, patience);
}

absl::StatusOr<v1::CreateSessionResponse> MasterClient::Call(
    const v1::CreateSessionRequest& request, const Patience& patience) {
  return impl_->Call(&Stub::CreateSession, request, patience);
}

absl::StatusOr<v1::ExtendSessionResponse> MasterClient::Call(
    const v1::ExtendSessionRequest& request, const Patience& patience) {
  return impl_->Call(&Stub::ExtendSession, request, patience);
}

absl::StatusOr<v1::CloseSessionResponse> MasterClient::Call(const v1::CloseSessionRequest& request,
                                                            const Patience& patience) {
  return impl_->Call(&Stub::CloseSession, request, patience);
}

absl::StatusOr<v1::RenewSessionsResponse> MasterClient::Call(
    const v1::RenewSessionsRequest& request, const Patience& patience) {
  return impl_->Call(&Stub::RenewSessions, request, patience);
}

absl::StatusOr<v1::ListDevicesResponse> MasterClient::Call(const v1::ListDevicesRequest& request,
                                                           const Patience& patience) {
  return impl_->Call(&Stub::ListDevices, request, patience);
}

absl::StatusOr<v1::DescribeClusterResponse> MasterClient::Call(
    const v1::DescribeClusterRequest& request, const Patience& patience) {
  return impl_->Call(&Stub::DescribeCluster, request, patience);
}

absl::StatusOr<v1::UnregisterResponse> MasterClient::Call(const v1::UnregisterRequest& request,
                                                          const Patience& patience) {
  return impl_->Call(&Stub::Unregister, request, patience, /*wait_for_master=*/false);
}

absl::StatusOr<v1::LeaveSessionResponse> MasterClient::Call(const v1::LeaveSessionRequest& request,
                                                            const Patience& patience) {
  return impl_->Call(&Stub::LeaveSession, request, patience, /*wait_for_master=*/false);
}

std::vector<absl::StatusOr<v1::DescribeWorkerResponse>> DescribeWorkers(
    const std::vector<std::string>& addresses, Instant deadline) {
  struct Call {
    std::unique_ptr<v1::WorkerService::Stub> stub;
    grpc::ClientContext context;
    v1::DescribeWorkerResponse response;
    grpc::Status status;
  };
  grpc::CompletionQueue queue;
  std::vector<Call> calls(addresses.size());
  for (size_t i = 0; i < calls.size(); ++i) {
    Call& call = calls[i];
    call.stub = v1::WorkerService::NewStub(OpenChannel(addresses[i]));
    SetDeadline(call.context, deadline);
    call.stub->AsyncDescribeWorker(&call.context, {}, &queue)
        ->Finish(&call.response, &call.status, &call);
  }
  queue.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue.Next(&tag, &ok);) {
  }

  std::vector<absl::StatusOr<v1::DescribeWorkerResponse>> results;
  for (Call& call : calls) {
    if (call.status.ok()) {
      results.emplace_back(std::move(call.response));
    } else {
      results.emplace_back(FromGrpc(call.status));
    }
  }
  return results;
}

}  // namespace tensorferry
