#include "dataplane/backends/ucx/rdma/registrar.h"

#include <ucm/api/ucm.h>

#include "base/status.h"
#include "base/text.h"
#include "dataplane/wire/frame.h"

namespace tensorferry {
namespace {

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

UcxMemoryRegion::~UcxMemoryRegion() {
  if (fork_guard.forked()) {
    new (std::nothrow)
        std::shared_ptr<UcxContext>(std::move(context));  // The parent's to clean up.
  } else if (handle != nullptr) {
    ucp_mem_unmap(context->get(), handle);
    MemoryRegion::locked_bytes -= range.size();
  }
}

std::shared_ptr<MemoryRegion> UcxRegistrar::FindRegistered(MutableBytes wanted) {
  const MutexLock lock(mutex_);
  for (auto below = std::make_reverse_iterator(registered_.upper_bound(wanted.data()));
       below != registered_.rend(); ++below) {
    const std::shared_ptr<UserRegion> held = below->second.lock();
    if (held != nullptr && (*held)->Contains(&wanted.back())) return *held;
  }
  return nullptr;
}

absl::StatusOr<std::shared_ptr<MemoryRegion>> UcxRegistrar::Register(MutableBytes wanted) {
  if (std::shared_ptr<MemoryRegion> region = FindRegistered(wanted)) return region;
  return Map(wanted, nullptr);
}

absl::StatusOr<std::shared_ptr<MemoryRegion>> UcxRegistrar::RegisterOnGpu(
    Gpu& gpu, const GpuAllocation& allocation, MutableBytes wanted) {
  if (std::shared_ptr<MemoryRegion> region = FindRegistered(wanted)) return region;
  ForgetEarlierAllocations(allocation);
  return Map(wanted, &gpu);
}

absl::StatusOr<MemoryRegistration> UcxRegistrar::Preregister(MutableBytes range, Gpu* gpu) {
  if (gpu != nullptr) {
    const std::optional<GpuAllocation> allocation = gpu->AllocationAt(range.data());
    if (!allocation || !allocation->shareable)
      return MemoryRegistration();  // It is not read in place.
    ForgetEarlierAllocations(*allocation);
    range = allocation->range;  // As transfers ask for it.
  }
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<MemoryRegion> region, Map(range, gpu));
  auto held = std::make_shared<UserRegion>(std::move(region));
  const MutexLock lock(mutex_);
  std::erase_if(registered_, [](const auto& entry) { return entry.second.expired(); });
  registered_.emplace(range.data(), held);
  return MemoryRegistration([held] {});
}

absl::StatusOr<std::shared_ptr<MemoryRegion>> UcxRegistrar::Map(MutableBytes range,
                                                                Gpu* gpu) const {
  GpuScope current;
  if (gpu != nullptr) {
    FERRY_ASSIGN_OR_RETURN(current, gpu->MakeCurrent());
  } else if (any_gpu_ != nullptr) {
    current = any_gpu_->MakeNoneCurrent();  // Or UCX would register it with CUDA too, every time.
  }
  auto region = std::make_shared<UcxMemoryRegion>();
  region->context = context_;
  region->range = range;
  region->gpu = gpu;
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  params.address = range.data();
  params.length = range.size();
  params.memory_type = region->memory_type();
  ucp_mem_h handle = nullptr;
  ucs_status_t status = ucp_mem_map(context_->get(), &params, &handle);
  void* key = nullptr;
  size_t key_size = 0;
  if (status == UCS_OK) {
    region->handle = handle;
    MemoryRegion::locked_bytes += range.size();
    status = ucp_rkey_pack(context_->get(), handle, &key, &key_size);
  }
  if (status != UCS_OK) {
    return Error(absl::StatusCode::kResourceExhausted, "cannot register ",
                 FormatByteSize(range.size()), " for RDMA (", ucs_status_string(status),
                 gpu != nullptr
                     ? "); GPU memory must fit the GPU's BAR1, which `nvidia-smi -q` shows"
                     : "); it must be writable and fit the locked-memory limit, `ulimit -l`");
  }
  region->key.assign(static_cast<const char*>(key), key_size);
  ucp_rkey_buffer_release(key);
  if (gpu != nullptr && !HasKeyOfCard(region->key)) {
    return absl::UnavailableError("no RDMA card of this link can reach the GPU's memory");
  }
  return region;
}

}  // namespace tensorferry
