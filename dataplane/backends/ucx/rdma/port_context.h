#pragma once

#include <array>
#include <memory>
#include <string>

#include <ucp/api/ucp.h>

#include "base/system.h"
#include "dataplane/backends/ucx/context.h"
#include "dataplane/backends/ucx/rdma/settings.h"
#include "devices/gpu.h"

namespace tensorferry {

// A range that is registered with one port.
struct PortMemory {
  ~PortMemory();

  std::shared_ptr<UcxContext> context;
  ucp_mem_h handle = nullptr;
  std::string key;
  ForkGuard fork_guard;
};

// One RDMA port of one worker, with a UCP context of its own. So we, and not UCX, choose the ports
// of each transfer, and one that fails takes no other with it. Any thread may use it.
class PortContext {
 public:
  // `any_gpu` is set if the context is to have CUDA support.
  static absl::StatusOr<std::shared_ptr<PortContext>> Open(const PortSetup& setup, Gpu* any_gpu);

  const std::string& name() const { return name_; }
  const std::shared_ptr<UcxContext>& context() const { return context_; }
  absl::StatusOr<std::shared_ptr<PortMemory>> Register(MutableBytes range, Gpu* gpu) const;

  // Probes read a peer's into ours. Its contents mean nothing.
  MutableBytes probe_bytes() { return probe_bytes_; }
  const PortMemory& probe_memory() const { return *probe_memory_; }

 private:
  // A packet of the largest MTU, on a page that a key exposes nothing else of.
  alignas(4096) std::array<std::byte, 4096> probe_bytes_ = {};
  std::string name_;
  std::shared_ptr<UcxContext> context_;
  Gpu* any_gpu_ = nullptr;
  std::shared_ptr<PortMemory> probe_memory_;
};

// Call it before registering a part of a GPU allocation.
void ForgetEarlierAllocations(const GpuAllocation& allocation);

}  // namespace tensorferry
