#include "control/client/master_client.h"

#include <algorithm>
#include <atomic>

#include "base/limits.h"
#include "base/mutex.h"
#include "control/rpc/fan_out.h"
#include "control/rpc/rpc_target.h"
#include "control/security/socket_owners.h"
#include "proto/services.grpc.pb.h"
#include "tensorferry/options.h"

namespace tensorferry {

using Stub = v1::MasterService::Stub;

class MasterClient::Impl {
 public:
  Impl(const HostPort& master, Trust trust)
      : address(master.ToString()),
        trust_(std::move(trust)),
        target_(address, trust_, KeepAlive::kYes) {}

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request, const WaitLimit& wait_limit) {
    // A caller that is only leaving does not wait for an absent master.
    constexpr bool waits = !std::is_same_v<Request, v1::UnregisterRequest> &&
                           !std::is_same_v<Request, v1::LeaveSessionRequest> &&
                           !std::is_same_v<Request, v1::LeaveBarrierRequest>;
    FERRY_RETURN_IF_ERROR(CheckSize("the request", request.ByteSizeLong(), kMaxRequestSize));
    Attempts attempts;
    while (true) {
      const absl::StatusOr<RpcChannel> channel = target_.AwaitChannel(wait_limit);
      if (!channel.ok()) {
        if (!waits || !absl::IsUnavailable(channel.status())) return Refusal(channel.status());
        attempts.last_failure = std::string(channel.status().message());
        if (wait_limit.Pause(attempts.backoff.Next())) continue;
        return GaveUp(wait_limit, attempts);
      }
      grpc::ClientContext context;
      trust_.Sign(context);
      SetDeadline(context, wait_limit.deadline);
      const std::stop_callback cancel(wait_limit.cancel, [&context] { context.TryCancel(); });
      Response response;
      const grpc::Status status =
          ((*StubOn(channel->channel)).*method)(&context, request, &response);
      if (status.ok() || CameFromServer(status)) has_answered_ = true;
      if (status.ok()) return response;
      FERRY_RETURN_IF_ERROR(PrepareRetry(*channel, status, wait_limit, waits, attempts));
    }
  }

  const std::string address;

 private:
  struct Attempts {
    Backoff backoff;
    std::string last_failure;
    bool suspects_tls = false;
  };

  static constexpr Nanos kConnectSlice = std::chrono::milliseconds(20);
  static constexpr Nanos kRestartWait = std::chrono::seconds(1);

  // This also drives gRPC's attempts to connect. A call that waited in gRPC instead would not learn
  // that the master has come back with other credentials.
  static bool AwaitConnection(grpc::Channel& channel, Nanos longest, const WaitLimit& wait_limit) {
    const WaitLimit limit{std::min(Now() + longest, wait_limit.deadline), wait_limit.cancel};
    while (!limit.exhausted()) {
      if (channel.WaitForConnected(std::chrono::system_clock::now() + kConnectSlice)) return true;
    }
    return false;
  }

  // Keeps the last stub, since making one registers every method with the channel.
  std::shared_ptr<Stub> StubOn(const std::shared_ptr<grpc::Channel>& channel) {
    const MutexLock lock(stub_mutex_);
    if (channel != stub_channel_) {
      stub_channel_ = channel;
      stub_ = std::make_shared<Stub>(channel);
    }
    return stub_;
  }

  // Waits until the next attempt, or returns the error with which the call ends.
  absl::Status PrepareRetry(const RpcChannel& channel, const grpc::Status& failure,
                            const WaitLimit& wait_limit, bool waits, Attempts& attempts) {
    absl::Status status = channel.Explain(failure);
    if (absl::IsUnauthenticated(status)) return Refusal(status);
    if (CameFromServer(failure) || status == OwnersUnknown()) return status;
    if (absl::IsUnimplemented(status)) {
      return Error(absl::StatusCode::kFailedPrecondition, "the server at ", address,
                   " is not a Tensorferry master, or is of an older release");
    }
    if (!wait_limit.exhausted() && !absl::IsDeadlineExceeded(status)) {
      if (!waits) return WithContext("lost the master at " + address, status);
      attempts.last_failure = std::string(status.message());
      // It must fail twice, since a master that dies during a trial seems to reject us.
      const absl::Status diagnosis = target_.Diagnose(channel, failure, wait_limit);
      if (std::exchange(attempts.suspects_tls, !diagnosis.ok()) && !diagnosis.ok()) {
        return Refusal(diagnosis);
      }
      if (wait_limit.Pause(attempts.backoff.Next())) {
        // The first failures may show a mistake, and a name's addresses may change.
        const bool is_restart = has_answered_ && target_.is_fixed() && diagnosis.ok();
        const bool connected = AwaitConnection(
            *channel.channel, is_restart ? kRestartWait : kConnectSlice, wait_limit);
        if (is_restart && !connected) attempts.backoff = {};  // That wait was pause enough.
        return absl::OkStatus();
      }
    }
    return GaveUp(wait_limit, attempts);
  }

  absl::Status GaveUp(const WaitLimit& wait_limit, const Attempts& attempts) const {
    if (wait_limit.cancel.stop_requested()) {
      return Error(absl::StatusCode::kCancelled, "cancelled while waiting for the master at ",
                   address);
    }
    return Error(absl::StatusCode::kDeadlineExceeded, "the master at ", address,
                 " did not answer in time; is it running?",
                 attempts.last_failure.empty() ? "" : " (" + attempts.last_failure + ")");
  }

  absl::Status Refusal(const absl::Status& cause) const {
    return WithContext("cannot call the master at " + address, cause);
  }

  const Trust trust_;
  RpcTarget target_;
  std::atomic<bool> has_answered_ = false;

  Mutex stub_mutex_;
  std::shared_ptr<grpc::Channel> stub_channel_ ABSL_GUARDED_BY(stub_mutex_);
  std::shared_ptr<Stub> stub_ ABSL_GUARDED_BY(stub_mutex_);
};

absl::StatusOr<HostPort> MasterClient::ParseAddress(const std::string& text) {
  absl::StatusOr<HostPort> address = HostPort::Parse(text, kDefaultMasterPort);
  if (!address.ok()) return WithContext("the master's address", address.status());
  if (address->port == 0)
    return Invalid("the master's address needs the port that it bound, not 0");
  return address;
}

MasterClient::MasterClient(const HostPort& master, const Trust& trust)
    : impl_(std::make_unique<Impl>(master, trust)) {}

MasterClient::~MasterClient() = default;

const std::string& MasterClient::address() const { return impl_->address; }

#define FERRY_DEFINE_CALL(method)                                                             \
  absl::StatusOr<v1::method##Response> MasterClient::Call(const v1::method##Request& request, \
                                                          const WaitLimit& wait_limit) {      \
    return impl_->Call(&Stub::method, request, wait_limit);                                   \
  }
FERRY_MASTER_METHODS(FERRY_DEFINE_CALL)

WaitLimit UntilMasterExplains(const WaitLimit& wait_limit) {
  using namespace std::chrono_literals;
  const Nanos margin = std::clamp<Nanos>((wait_limit.deadline - Now()) / 4, 200ms, 250ms);
  return {wait_limit.deadline + margin, wait_limit.cancel};
}

std::vector<absl::StatusOr<v1::DescribeWorkerResponse>> DescribeWorkers(
    const std::vector<std::string>& addresses, const Trust& trust, Instant deadline) {
  std::vector<std::shared_ptr<RpcTarget>> targets;
  targets.reserve(addresses.size());
  for (const std::string& address : addresses) {
    targets.push_back(std::make_shared<RpcTarget>(address, trust));
  }
  auto answers = FanOut(targets, trust, deadline, &v1::WorkerService::Stub::AsyncDescribeWorker,
                        v1::DescribeWorkerRequest());
  std::vector<absl::StatusOr<v1::DescribeWorkerResponse>> results;
  results.reserve(answers.size());
  for (auto& answer : answers) results.push_back(std::move(answer.response));
  return results;
}

}  // namespace tensorferry
