#include "dataplane/backends/ucx/memory_events.h"

#include <sys/mman.h>
#include <ucm/api/ucm.h>

namespace tensorferry {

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
