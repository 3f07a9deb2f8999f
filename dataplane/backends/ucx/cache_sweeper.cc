#include "dataplane/backends/ucx/cache_sweeper.h"

#include <sys/timerfd.h>
#include <unistd.h>

#include <cerrno>

#include <ucs/async/async_fwd.h>
#include <ucs/memory/memtype_cache.h>

#include "base/exhaustion.h"
#include "dataplane/backends/ucx/context.h"

namespace tensorferry {
namespace {

constexpr size_t kWorthSweeping = 1 << 20;
// A program that keeps unmapping pays for a sweep only this often.
constexpr itimerspec kSweepDelay = {.it_interval = {}, .it_value = {0, 500'000'000}};
// The caches have seen an event by then.
constexpr int kAfterTheCaches = 2000;

// With CUDA and without its table of GPU memory, UCX asks the driver about each registration, which
// may wait for a GPU.
bool WouldLookForGpuMemory(ucp_context_h context) {
  ucp_context_attr_t attributes{};
  attributes.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
  return ucp_context_query(context, &attributes) == UCS_OK &&
         (attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0 &&
         ucs_memtype_cache_global_instance == nullptr;
}

}  // namespace

absl::StatusOr<std::unique_ptr<UcxCacheSweeper>> UcxCacheSweeper::Start(ucp_context_h context) {
  FileDescriptor timer(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
  if (!timer.valid()) return ExhaustionError(errno);
  auto sweeper = std::make_unique<UcxCacheSweeper>(context, std::move(timer));
  ucs_status_t status = ucs_async_set_event_handler(
      UCS_ASYNC_MODE_THREAD_SPINLOCK, sweeper->timer_.get(), UCS_EVENT_SET_EVREAD,
      [](int, ucs_event_set_types_t, void* self) { static_cast<UcxCacheSweeper*>(self)->Sweep(); },
      sweeper.get(), nullptr);
  if (status == UCS_OK) {
    status = ucm_set_event_handler(UCM_EVENT_VM_UNMAPPED | UCM_EVENT_FLAG_NO_INSTALL,
                                   kAfterTheCaches, OnUnmapped, sweeper.get());
  }
  if (status != UCS_OK) return UcxError("UCX cannot watch for unmapped memory", status);
  return sweeper;
}

UcxCacheSweeper::~UcxCacheSweeper() {
  ucm_unset_event_handler(UCM_EVENT_VM_UNMAPPED, OnUnmapped, this);
  if (!fork_guard_.forked()) ucs_async_remove_handler(timer_.get(), /*sync=*/1);
}

// This runs inside munmap and free, so it may neither lock nor allocate.
void UcxCacheSweeper::OnUnmapped(ucm_event_type_t /*type*/, ucm_event_t* event, void* self) {
  auto& sweeper = *static_cast<UcxCacheSweeper*>(self);
  if (sweeper.unmapped_ >= kWorthSweeping || sweeper.fork_guard_.forked()) return;
  const size_t size = event->vm_unmapped.size;
  if (sweeper.unmapped_.fetch_add(size) + size >= kWorthSweeping)
    timerfd_settime(sweeper.timer_.get(), 0, &kSweepDelay, nullptr);
}

void UcxCacheSweeper::Sweep() {
  uint64_t expirations = 0;
  if (read(timer_.get(), &expirations, sizeof(expirations)) < 0) return;
  unmapped_ = 0;
  if (WouldLookForGpuMemory(context_)) return;
  // Older versions clean up only if what is asked for is not in the cache.
  if (LoadedUcxVersion() < UcxVersion{1, 17}) ucm_vm_munmap(&scratch_, sizeof(scratch_));
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  params.address = &scratch_;
  params.length = sizeof(scratch_);
  params.memory_type = UCS_MEMORY_TYPE_HOST;
  ucp_mem_h handle = nullptr;
  if (ucp_mem_map(context_, &params, &handle) == UCS_OK) ucp_mem_unmap(context_, handle);
}

}  // namespace tensorferry
