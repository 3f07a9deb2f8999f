#pragma once

#include "control/master/worker_registry.h"
#include "control/rpc/protocol.h"
#include "control/storage/journal.h"
#include "proto/jobs.pb.h"

namespace tensorferry {

// The master's datasets and jobs; jobs/ implements it. MasterCore owns it. It runs under the
// master's mutex.
class JobService {
 public:
  virtual ~JobService() = default;

  // Loads `stored`, and writes later changes to `journal`, which may be null, until Shutdown.
  virtual absl::Status Restore(Journal* journal, const std::vector<Record>& stored,
                               Instant now) = 0;

#define FERRY_DECLARE(method) \
  virtual absl::StatusOr<v1::method##Response> Answer(const v1::method##Request& request) = 0;
  FERRY_PROMPT_JOB_METHODS(FERRY_DECLARE)
#undef FERRY_DECLARE
#define FERRY_DECLARE(method)                                                   \
  virtual void Serve(const v1::method##Request& request, const RpcContext& rpc, \
                     const Reply<v1::method##Response>& reply) = 0;
  FERRY_WAITING_JOB_METHODS(FERRY_DECLARE)
#undef FERRY_DECLARE

  // Whether Dispatch should not wait for the next tick.
  virtual bool needs_dispatch() const = 0;
  virtual void Dispatch(Instant now) = 0;
  virtual void Shutdown() = 0;
};

}  // namespace tensorferry
