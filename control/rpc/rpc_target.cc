#include "control/rpc/rpc_target.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

// The least time between the starts of two lookups. It is also how long a caller waits for one
// before it dials the last addresses.
constexpr Nanos kLookupInterval = std::chrono::seconds(1);
// How long a caller waits if there are no such addresses.
constexpr Nanos kFirstLookupTime = std::chrono::minutes(1);

}  // namespace

RpcTarget::RpcTarget(const std::string& address, const Trust& trust, KeepAlive keep_alive)
    : address_(HostPort::Parse(address, 0)),
      trust_(trust),
      keep_alive_(keep_alive),
      is_fixed_(address_.ok() && IsNumeric(address_->host)) {
  const MutexLock lock(mutex_);
  if (!address_.ok()) {
    channel_ = address_.status();
  } else if (is_fixed_) {
    Use(ResolveAll(*address_));
  } else {
    channel_ = Error(absl::StatusCode::kUnavailable, "cannot resolve the host ",
                     Quoted(address_->host), ": the name service has not answered");
  }
}

WaitLimit RpcTarget::Refresh() {
  const Instant now = Now();
  if (is_fixed_ || !address_.ok()) return {now};
  const MutexLock lock(mutex_);
  TakeFinishedLookup();
  if (IsConnected()) return {now};
  if (!lookup_) {
    if (now < next_lookup_) return {now};
    lookup_.emplace(*address_);
    next_lookup_ = now + kLookupInterval;
  }
  return {channel_.ok() ? next_lookup_ : now + kFirstLookupTime, lookup_->finished()};
}

absl::StatusOr<RpcChannel> RpcTarget::Channel() {
  const MutexLock lock(mutex_);
  TakeFinishedLookup();
  return channel_;
}

absl::StatusOr<RpcChannel> RpcTarget::AwaitChannel(const WaitLimit& wait_limit) {
  if (const WaitLimit lookup = Refresh(); !lookup.exhausted()) {
    std::stop_source either;
    const auto wake = [&either] { either.request_stop(); };
    const std::stop_callback on_finished(lookup.cancel, wake);
    const std::stop_callback on_cancelled(wait_limit.cancel, wake);
    WaitLimit{wait_limit.deadline, either.get_token()}.Pause(lookup.deadline - Now());
  }
  return Channel();
}

absl::Status RpcTarget::Diagnose(const RpcChannel& channel, const grpc::Status& failure,
                                 const WaitLimit& wait_limit) {
  if (failure.error_code() != grpc::UNAVAILABLE || CameFromServer(failure) ||
      channel.WasVetoed(failure)) {
    return absl::OkStatus();
  }
  MutexLock lock(mutex_);
  if (IsConnected()) return absl::OkStatus();
  const std::vector<HostPort> addresses = route_.addresses;
  lock.Unlock();
  for (const HostPort& address : addresses) {
    if (wait_limit.exhausted()) break;
    FERRY_RETURN_IF_ERROR(trust_.Diagnose(address_->host, address, wait_limit));
  }
  return absl::OkStatus();
}

bool RpcTarget::IsConnected() const {
  return channel_.ok() &&
         channel_->channel->GetState(/*try_to_connect=*/false) == GRPC_CHANNEL_READY;
}

void RpcTarget::TakeFinishedLookup() {
  if (!lookup_ || !lookup_->finished().stop_requested()) return;
  if (!IsConnected()) Use(lookup_->result());
  lookup_.reset();
}

void RpcTarget::Use(const absl::StatusOr<std::vector<HostPort>>& found) {
  if (!found.ok()) {
    if (!channel_.ok()) channel_ = found.status();
    return;
  }
  RpcRoute route = ChooseRoute(*address_, *found, trust_);
  // A name service may rotate its answers, and a new channel would start to connect afresh.
  if (std::ranges::is_permutation(route.addresses, route_.addresses)) return;
  route_ = std::move(route);
  channel_ = OpenChannel(*address_, route_, trust_, keep_alive_);
}

LookupAlarm::LookupAlarm(const WaitLimit& lookup, const WaitLimit& caller,
                         grpc::CompletionQueue* queue, void* tag) {
  const Nanos left = std::min(lookup.deadline, caller.deadline) - Now();
  alarm_.Set(queue, std::chrono::system_clock::now() + left, tag);
  on_finished_.emplace(lookup.cancel, Ring{&alarm_});
  on_cancelled_.emplace(caller.cancel, Ring{&alarm_});
}

}  // namespace tensorferry
