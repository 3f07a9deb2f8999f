#pragma once

#include <memory>

#include "dataplane/backends/ucx/connection.h"
#include "dataplane/backends/ucx/rdma/registrar.h"
#include "dataplane/transport/remote_memory.h"

namespace tensorferry {

// A lane whose receiver can also read the sender's memory, with one-sided gets.
class RdmaLane : public UcxLane, private Fetcher {
 public:
  RdmaLane(std::shared_ptr<UcxWorker> worker, const LaneTuning& tuning,
           std::shared_ptr<UcxPinner> pinner)
      : UcxLane(std::move(worker), tuning), pinner_(std::move(pinner)) {}

  Fetcher* fetcher() override { return this; }
  bool FinishClosing() override { return reads_ == 0 && UcxLane::FinishClosing(); }

 private:
  struct Read;

  MemoryPinner& pinner() override { return *pinner_; }
  void Fetch(const RemoteBytes& from, MutableBytes to, std::shared_ptr<PinnedRange> pinned,
             std::function<void()> done) override;
  static void OnRead(void* request, ucs_status_t status, void* read);

  const std::shared_ptr<UcxPinner> pinner_;
  int reads_ = 0;
};

}  // namespace tensorferry
