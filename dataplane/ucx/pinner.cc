#include "dataplane/ucx/pinner.h"

#include <sys/mman.h>
#include <ucm/api/ucm.h>

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {

UcxPinnedRange::~UcxPinnedRange() {
  if (fork_guard.forked()) {
    new std::shared_ptr<UcxContext>(std::move(context));  // The parent's to clean up.
  } else if (handle != nullptr) {
    ucp_mem_unmap(context->get(), handle);
  }
}

absl::StatusOr<std::shared_ptr<PinnedRange>> UcxPinner::Pin(MutableBytes wanted) {
  {
    const std::lock_guard lock(mutex_);
    for (auto below = std::make_reverse_iterator(registered_.upper_bound(wanted.data()));
         below != registered_.rend(); ++below) {
      const std::shared_ptr<Promise> promise = below->second.lock();
      if (promise != nullptr && (*promise)->Contains(&wanted.back())) return *promise;
    }
  }
  return Map(wanted);
}

absl::StatusOr<std::shared_ptr<void>> UcxPinner::Register(MutableBytes range) {
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<PinnedRange> pinned, Map(range));
  auto promise = std::make_shared<Promise>(std::move(pinned));
  const std::lock_guard lock(mutex_);
  std::erase_if(registered_, [](const auto& entry) { return entry.second.expired(); });
  registered_.emplace(range.data(), promise);
  return promise;
}

absl::StatusOr<std::shared_ptr<PinnedRange>> UcxPinner::Map(MutableBytes range) const {
  auto pinned = std::make_shared<UcxPinnedRange>();
  pinned->context = context_;
  pinned->range = range;
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  params.address = range.data();
  params.length = range.size();
  params.memory_type = UCS_MEMORY_TYPE_HOST;
  ucp_mem_h handle = nullptr;
  ucs_status_t status = ucp_mem_map(context_->get(), &params, &handle);
  void* key = nullptr;
  size_t key_size = 0;
  if (status == UCS_OK) {
    pinned->handle = handle;
    status = ucp_rkey_pack(context_->get(), handle, &key, &key_size);
  }
  if (status != UCS_OK) {
    return Error(absl::StatusCode::kResourceExhausted, "cannot register ",
                 FormatByteSize(range.size()), " for RDMA (", ucs_status_string(status),
                 "); it must be writable and fit the locked-memory limit, `ulimit -l`");
  }
  pinned->key.assign(static_cast<const char*>(key), key_size);
  ucp_rkey_buffer_release(key);
  return pinned;
}

bool UcxSeesUnmapping() {
  // UCX reports what mremap moves away, but not what it lands on.
  const ucm_event_callback_t report_target = [](ucm_event_type_t, ucm_event_t* event, void*) {
    const auto& call = event->mremap;
    if (call.result != MAP_FAILED && call.result != call.address)
      ucm_vm_munmap(call.result, call.new_size);
  };
  constexpr int kAfterTheCall = 1000;
  // Setting a handler installs the hooks, unless the user has turned them off.
  static const bool sees =
      ucm_set_event_handler(UCM_EVENT_MREMAP, kAfterTheCall, report_target, nullptr) == UCS_OK &&
      ucm_test_events(UCM_EVENT_VM_UNMAPPED) == UCS_OK;
  return sees;
}

}  // namespace tensorferry
