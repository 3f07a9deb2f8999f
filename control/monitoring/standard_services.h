#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include <grpcpp/generic/async_generic_service.h>

#include "base/mutex.h"
#include "control/rpc/rpc_server.h"
#include "proto/health.pb.h"
#include "proto/reflection.pb.h"

namespace tensorferry {

// gRPC's health and reflection services, on the RpcServer's thread. Monitoring owns it. gRPC's own
// versions apply to every server in the process, bring threads, and would not ask for the token.
class StandardServices {
 public:
  // Make it before the server starts, and call Listen after. `services` are the others' full names.
  StandardServices(RpcServer& server, std::vector<std::string> services);
  void Listen();

  // Any thread may call these. It begins as not serving.
  bool serving();
  void set_serving(bool serving);

 private:
  struct Call;
  using CallPtr = std::shared_ptr<Call>;

  void Route(const CallPtr& call);
  template <typename Request>
  void Read(const CallPtr& call, void (StandardServices::*next)(const CallPtr&, const Request&));
  void Finish(const CallPtr& call, const grpc::Status& status);

  void Check(const CallPtr& call, const health::HealthCheckRequest& request);
  void Watch(const CallPtr& call, const health::HealthCheckRequest& request);
  void Answer(const CallPtr& call, const reflection::Question& question);
  void WriteIfChanged(const CallPtr& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Has(const std::string& service) const;

  RpcServer& server_;
  std::vector<std::string> services_;
  grpc::AsyncGenericService generic_;

  Mutex mutex_;
  bool serving_ ABSL_GUARDED_BY(mutex_) = false;
  std::set<CallPtr> watches_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorferry
