#pragma once

#include <cstdint>
#include <memory>
#include <stop_token>

#include "control/client/master_client.h"
#include "devices/device_manager.h"
#include "runtime/session/session_port.h"

namespace tensorferry {

// The session in which a job's workers and consumers meet. Give `handle` to JobHost::Release.
struct JobSession {
  uint64_t handle = 0;
  std::shared_ptr<SessionPort> port;
};

// What task runners and consumers need of their worker, which outlives them. Any thread may call
// it.
class JobHost {
 public:
  virtual ~JobHost() = default;

  virtual const std::shared_ptr<ProgressEngine>& engine() const = 0;
  virtual const DeviceManager& devices() const = 0;
  virtual size_t allocation_limit() const = 0;
  // Requested when the worker begins to drain, or stops.
  virtual std::stop_token draining() const = 0;
  virtual MasterClient& master() = 0;
  virtual const v1::Caller& caller() const = 0;
  virtual absl::StatusOr<JobSession> JoinJob(const v1::Job& job, const WaitLimit& wait_limit) = 0;
  virtual void Release(uint64_t handle) = 0;
};

// All workers send to a consumer under this one key, and it receives from any of them.
inline Key KeyOfConsumer(uint64_t consumer) {
  return {"element", static_cast<int64_t>(consumer >> 2)};
}

}  // namespace tensorferry
