#pragma once

#include <filesystem>

#include "base/device_name.h"
#include "base/status.h"
#include "base/system.h"
#include "control/client/lease_keeper.h"
#include "graph/nodes.h"
#include "proto/jobs.pb.h"
#include "tensorferry/client.h"

namespace tensorferry {

inline v1::OpUse MakeOpUse(const std::string& op, const Attrs& args) {
  v1::OpUse use;
  use.set_op(op);
  WriteAttrs(args, *use.mutable_args());
  return use;
}

// A built-in op's relative path starts from the caller's working directory, not from a worker's.
inline std::string ResolveCallerPath(const std::string& path) {
  if (path.empty() || path[0] == '/') return path;
  std::error_code error;
  const std::filesystem::path whole = std::filesystem::absolute(path, error);
  return error ? path : whole.string();
}

// Orders task 2 before task 10, which comparing the text would not.
inline bool WorkerNameLess(const std::string& a, const std::string& b) {
  return WorkerName::Parse(a).value_or(WorkerName()) < WorkerName::Parse(b).value_or(WorkerName());
}

// A Client's connection to the master, and the leases of the sessions that it has created. Any
// thread may call it.
class Client::Impl {
 public:
  Impl(const HostPort& master, const Trust& trust, absl::Duration timeout)
      : master_(master), connection_(master, trust), timeout_(timeout) {}

  template <typename Request>
  // NOLINTNEXTLINE(performance-unnecessary-value-param): some requests are given an id.
  auto Call(Request request, const CallOptions& options)
      -> decltype(std::declval<MasterClient>().Call(request, {})) {
    FERRY_RETURN_IF_ERROR(CheckProcess());
    if constexpr (requires { request.request_id(); }) request.set_request_id(RandomId());
    return connection_->master.Call(request, LimitOf(options));
  }

  absl::Duration TimeoutOf(const CallOptions& options) const {
    return options.timeout.value_or(timeout_);
  }
  WaitLimit LimitOf(const CallOptions& options) const {
    return {After(TimeoutOf(options)), options.cancel};
  }
  // For each of several calls that share one timeout.
  static CallOptions Until(Instant deadline, const CallOptions& options) {
    return {TimeUntil(deadline), options.cancel};
  }
  absl::Status CheckProcess() const { return connection_.Check(); }
  const HostPort& master() const { return master_; }
  const Trust& trust() const { return connection_->trust; }
  LeaseKeeper& leases() { return connection_->leases; }

 private:
  struct Connection {
    Connection(const HostPort& address, const Trust& trust)
        : trust(trust), master(address, trust) {}

    const Trust trust;
    MasterClient master;
    LeaseKeeper leases{master};
  };

  const HostPort master_;
  ProcessLocal<Connection> connection_;
  const absl::Duration timeout_;
};

}  // namespace tensorferry
