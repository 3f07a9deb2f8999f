#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "base/clock.h"
#include "base/net/network.h"
#include "control/rpc/protocol.h"
#include "control/security/trust.h"
#include "proto/control.pb.h"
#include "proto/jobs.pb.h"

namespace tensorferry {

// Blocking calls to the master. One that finds no master or loses it is sent again, with back-off,
// so it must be harmless twice or have a request id. Any thread may call it.
class MasterClient {
 public:
  static absl::StatusOr<HostPort> ParseAddress(const std::string& text);

  MasterClient(const HostPort& master, const Trust& trust);
  ~MasterClient();

  const std::string& address() const;

#define FERRY_DECLARE_CALL(method) \
  absl::StatusOr<v1::method##Response> Call(const v1::method##Request&, const WaitLimit&);
  FERRY_MASTER_METHODS(FERRY_DECLARE_CALL)
#undef FERRY_DECLARE_CALL

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

// For a call that waits at the master. The master gives up a little before the call would, and it
// alone knows what is missing.
WaitLimit UntilMasterExplains(const WaitLimit& wait_limit);

// Asks the workers at `addresses` themselves, all at once.
std::vector<absl::StatusOr<v1::DescribeWorkerResponse>> DescribeWorkers(
    const std::vector<std::string>& addresses, const Trust& trust, Instant deadline);

}  // namespace tensorferry
