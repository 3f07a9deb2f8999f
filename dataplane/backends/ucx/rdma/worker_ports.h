#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "dataplane/backends/ucx/rdma/port_context.h"
#include "dataplane/hardware/rail_plan.h"
#include "dataplane/transport/ucx_variables.h"
#include "devices/device_manager.h"
#include "proto/link.pb.h"

namespace tensorferry {

// An error if it is malformed, or UNAVAILABLE if it has no ports.
absl::StatusOr<PortOffer> ParseOffer(const v1::RdmaOffer& offer);

// The RDMA ports of one worker: which it offers at present, and their contexts, each opened when it
// is first needed. The RDMA back end owns it. Any thread may use it.
class WorkerPorts {
 public:
  // `devices` may be null.
  WorkerPorts(RdmaOptions options, const DeviceManager* devices, bool gpudirect);

  // The ports that are in order now. An error says why there is none.
  absl::StatusOr<v1::RdmaOffer> Offer();
  // One that cannot be opened is left out of the offers for a while.
  absl::StatusOr<std::shared_ptr<PortContext>> Open(const std::string& name);
  // Those that memory on `gpu`, or on the host if that is null, takes with a peer like this worker.
  absl::StatusOr<std::vector<std::shared_ptr<PortContext>>> OpenPreferred(const Gpu* gpu);
  int NumaNodeOf(const PortContext& port);

  // Gives the GPU a place in later offers.
  void NoteInUse(const Gpu& gpu);
  // The GPUs of places 1 and up, in one of this worker's offers.
  std::vector<const Gpu*> GpusOf(const v1::RdmaOffer& offer) const;

 private:
  struct Failure {
    absl::Status status;
    Instant until;
  };

  absl::StatusOr<v1::RdmaOffer> Survey() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const RdmaOptions options_;
  const std::vector<Gpu*> gpus_;
  const bool gpudirect_;
  const std::string net_devices_ = UcxNetDevices();
  const int numa_node_ = CurrentNumaNode();
  const int local_rank_ = LocalRankForPorts();

  Mutex mutex_;
  std::vector<uint32_t> in_use_ ABSL_GUARDED_BY(mutex_);  // Indices in `gpus_`.
  std::vector<RdmaPort> listed_ ABSL_GUARDED_BY(mutex_);
  absl::StatusOr<v1::RdmaOffer> offer_ ABSL_GUARDED_BY(mutex_);
  Instant offer_expires_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::shared_ptr<PortContext>> open_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Failure> failed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorferry
