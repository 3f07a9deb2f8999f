#include "dataplane/backends/ucx/rdma/port_context.h"

#include <ucm/api/ucm.h>

#include <map>

#include "base/mutex.h"
#include "base/status.h"
#include "base/text.h"
#include "dataplane/backends/ucx/log.h"
#include "dataplane/wire/frame.h"

namespace tensorferry {
namespace {

// UCX registers GPU memory without complaint when no card can reach it, and would then emulate the
// reads. A packed key is a bitmap of memory domains, the memory type, and each domain's size and
// key.
bool HasKeyOfCard(std::string_view packed) {
  FrameReader key(std::as_bytes(std::span(packed)));
  const int domains = std::popcount(key.Get<uint64_t>());
  key.Get<uint8_t>();
  for (int i = 0; i < domains; ++i) {
    if (key.Get<uint8_t>() > 0) return true;
  }
  return false;
}

}  // namespace

// UCX's cache goes by address, and its hooks can miss GPU memory being freed. A buffer id is never
// used again, so a new one tells us to drop whatever UCX has at that address.
void ForgetEarlierAllocations(const GpuAllocation& allocation) {
  static auto* const mutex = new Mutex;
  static auto* const seen = new std::map<const std::byte*, GpuAllocation>;  // By their ends.
  const MutexLock lock(*mutex);
  const MutableBytes range = allocation.range;
  const std::byte* end = range.data() + range.size();
  auto earlier = seen->upper_bound(range.data());
  if (earlier != seen->end() && earlier->second.id == allocation.id) return;
  while (earlier != seen->end() && earlier->second.range.data() < end)
    earlier = seen->erase(earlier);
  seen->emplace(end, allocation);
  ucm_vm_munmap(range.data(), range.size());
}

PortMemory::~PortMemory() {
  if (fork_guard.forked()) {
    new (std::nothrow)
        std::shared_ptr<UcxContext>(std::move(context));  // The parent's to clean up.
  } else if (handle != nullptr) {
    ucp_mem_unmap(context->get(), handle);
  }
}

absl::StatusOr<std::shared_ptr<PortContext>> PortContext::Open(const PortSetup& setup,
                                                               Gpu* any_gpu) {
  auto port = std::make_shared<PortContext>();
  port->name_ = setup.port;
  port->any_gpu_ = any_gpu;
  FERRY_ASSIGN_OR_RETURN(port->context_,
                         UcxContext::Create(SettingsFor(setup), UcxContext::kWithRma));
  FERRY_ASSIGN_OR_RETURN(port->probe_memory_, port->Register(port->probe_bytes_, nullptr));
  return port;
}

absl::StatusOr<std::shared_ptr<PortMemory>> PortContext::Register(MutableBytes range,
                                                                  Gpu* gpu) const {
  GpuScope current;
  if (gpu != nullptr) {
    FERRY_ASSIGN_OR_RETURN(current, gpu->MakeCurrent());
  } else if (any_gpu_ != nullptr) {
    current = any_gpu_->MakeNoneCurrent();  // Or UCX would register it with CUDA too, every time.
  }
  auto memory = std::make_shared<PortMemory>();
  memory->context = context_;
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  params.address = range.data();
  params.length = range.size();
  params.memory_type = gpu != nullptr ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
  ucp_mem_h handle = nullptr;
  const UcxComplaints complaints;
  ucs_status_t status = ucp_mem_map(context_->get(), &params, &handle);
  void* key = nullptr;
  size_t key_size = 0;
  if (status == UCS_OK) {
    memory->handle = handle;
    status = ucp_rkey_pack(context_->get(), handle, &key, &key_size);
  }
  if (status != UCS_OK) {
    return Error(
        absl::StatusCode::kResourceExhausted,
        UcxError(absl::StrCat("cannot register ", FormatByteSize(range.size()), " for RDMA"),
                 status)
            .message(),
        gpu != nullptr ? "; GPU memory must fit the GPU's BAR1, which `nvidia-smi -q` shows"
                       : "; it must be writable and fit the locked-memory limit, `ulimit -l`");
  }
  memory->key.assign(static_cast<const char*>(key), key_size);
  ucp_rkey_buffer_release(key);
  if (gpu != nullptr && !HasKeyOfCard(memory->key)) {
    return absl::UnavailableError("no RDMA card of this link can reach the GPU's memory");
  }
  return memory;
}

}  // namespace tensorferry
