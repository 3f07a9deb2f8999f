#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "base/clock.h"
#include "base/network.h"
#include "proto/control.pb.h"

namespace tensorferry {

// Blocking calls to the master, which wait for it if it is absent. Any thread may call it.
class MasterClient {
 public:
  static absl::StatusOr<HostPort> ParseAddress(const std::string& text);

  explicit MasterClient(const HostPort& master);
  ~MasterClient();

  template <typename Response>
  using Result = absl::StatusOr<Response>;

  Result<v1::RegisterResponse> Call(const v1::RegisterRequest&, const Patience&);
  Result<v1::HeartbeatResponse> Call(const v1::HeartbeatRequest&, const Patience&);
  Result<v1::JoinSessionResponse> Call(const v1::JoinSessionRequest&, const Patience&);
  Result<v1::CreateSessionResponse> Call(const v1::CreateSessionRequest&, const Patience&);
  Result<v1::ExtendSessionResponse> Call(const v1::ExtendSessionRequest&, const Patience&);
  Result<v1::CloseSessionResponse> Call(const v1::CloseSessionRequest&, const Patience&);
  Result<v1::RenewSessionsResponse> Call(const v1::RenewSessionsRequest&, const Patience&);
  Result<v1::ListDevicesResponse> Call(const v1::ListDevicesRequest&, const Patience&);
  Result<v1::DescribeClusterResponse> Call(const v1::DescribeClusterRequest&, const Patience&);
  // These two are farewells, and do not wait for an absent master.
  Result<v1::UnregisterResponse> Call(const v1::UnregisterRequest&, const Patience&);
  Result<v1::LeaveSessionResponse> Call(const v1::LeaveSessionRequest&, const Patience&);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

// Asks the workers at `addresses` themselves, all at once.
std::vector<absl::StatusOr<v1::DescribeWorkerResponse>> DescribeWorkers(
    const std::vector<std::string>& addresses, Instant deadline);

}  // namespace tensorferry
