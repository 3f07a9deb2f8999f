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

// Makes blocking calls to the master for a Client or a worker. A call that cannot reach the master
// is retried, so it must be idempotent or have a request id. Any thread may call it.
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

// Extends the limit of a call that waits at the master. The master gives up a little before the
// call's deadline, and only its error says what was missing.
WaitLimit UntilMasterExplains(const WaitLimit& wait_limit);

// Asks the workers at `addresses` themselves, all at once.
std::vector<absl::StatusOr<v1::DescribeWorkerResponse>> DescribeWorkers(
    const std::vector<std::string>& addresses, const Trust& trust, Instant deadline);

}  // namespace tensorferry
