#include "dataplane/backends/ucx/memory_events.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <link.h>
#include <sys/mman.h>
#include <ucm/api/ucm.h>

#include <atomic>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/mutex.h"

namespace tensorferry {
namespace {

constexpr int kAfterTheCall = 1000;

std::atomic<bool> copies_are_entangled;

// One copy of libucm, the part of UCX that has the hooks.
struct Ucm {
  template <typename Function>
  Function* Find(const char* name) const {
    return reinterpret_cast<Function*>(dlsym(library, name));
  }

  // Hears `event` if the copy learns of it, and installs no hook.
  bool Listen(int event, ucm_event_callback_t handler, void* argument) const {
    return set_handler(event | UCM_EVENT_FLAG_NO_INSTALL, kAfterTheCall, handler, argument) ==
           UCS_OK;
  }

  void* const library;
  decltype(&ucm_set_event_handler) set_handler =
      Find<decltype(ucm_set_event_handler)>("ucm_set_event_handler");
  decltype(&ucm_unset_event_handler) unset_handler =
      Find<decltype(ucm_unset_event_handler)>("ucm_unset_event_handler");
  decltype(&ucm_set_external_event) set_external =
      Find<decltype(ucm_set_external_event)>("ucm_set_external_event");
  decltype(&ucm_vm_munmap) report = Find<decltype(ucm_vm_munmap)>("ucm_vm_munmap");
};

// In the order in which they were loaded.
std::vector<std::string> UcmPaths() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* found) {
        // Python wheels bring their own under names like libucm-1a2b3c4d.so.0.
        const std::string name = std::filesystem::path(library->dlpi_name).filename();
        if (name.starts_with("libucm.") || name.starts_with("libucm-"))
          static_cast<std::vector<std::string>*>(found)->emplace_back(library->dlpi_name);
        return 0;
      },
      &paths);
  return paths;
}

void PassOn(ucm_event_type_t /*type*/, ucm_event_t* event, void* to) {
  static_cast<Ucm*>(to)->report(event->vm_unmapped.address, event->vm_unmapped.size);
}

// UCX reports what mremap moves away, but not what it lands on.
void ReportRemapTarget(ucm_event_type_t /*type*/, ucm_event_t* event, void* to) {
  const auto& call = event->mremap;
  if (call.result != MAP_FAILED && call.result != call.address)
    static_cast<Ucm*>(to)->report(call.result, call.new_size);
}

void ReportFreedGpuMemory(ucm_event_type_t /*type*/, ucm_event_t* event, void* /*unused*/) {
  ucm_vm_munmap(event->mem_type.address, event->mem_type.size);
}

bool AreOne(const Ucm& earlier, const Ucm& later) {
  const ucm_event_callback_t note = [](ucm_event_type_t, ucm_event_t* event, void* heard) {
    if (event->vm_unmapped.address == heard) *static_cast<bool*>(heard) = true;
  };
  bool heard = false;
  later.Listen(UCM_EVENT_VM_UNMAPPED, note, &heard);
  earlier.report(&heard, sizeof(heard));
  later.unset_handler(UCM_EVENT_VM_UNMAPPED, note, &heard);
  return heard;
}

// Adds a copy to `chain`, which ends with the newest.
void AddUcm(std::vector<Ucm*>& chain, Ucm* added) {
  if (!chain.empty() && AreOne(*chain.back(), *added)) {
    copies_are_entangled = true;
    return;
  }
  // If this fails the user has turned the copy's events off, and it has neither hooks nor a cache.
  if (!added->Listen(UCM_EVENT_MREMAP, ReportRemapTarget, added)) return;
  if (!chain.empty()) {
    Ucm* previous = chain.back();
    if (added->set_handler(UCM_EVENT_VM_UNMAPPED, kAfterTheCall, PassOn, previous) == UCS_OK) {
      // Its hooks work. The others would otherwise try their own, and make no more caches.
      for (const Ucm* earlier : chain)
        earlier->set_external(UCM_EVENT_VM_UNMAPPED | UCM_EVENT_MREMAP);
    } else {
      added->Listen(UCM_EVENT_VM_UNMAPPED, PassOn, previous);  // A later copy's may.
    }
    // They cannot know what they have missed. Memory that is in use stays registered.
    previous->report(nullptr, size_t{1} << 62);
  }
  chain.push_back(added);
}

// Only the first copy to try can hook CUDA, and the others then go without a cache. Ours need not,
// because the registrar tells GPU allocations apart itself.
void ShareCudaHooks(const Ucm& other) {
  other.Listen(UCM_EVENT_MEM_TYPE_FREE, ReportFreedGpuMemory, nullptr);
  ucm_set_external_event(UCM_EVENT_MEM_TYPE_FREE);
}

void AddNewUcms() {
  static auto* const mutex = new Mutex;
  static auto* const known = new std::map<void*, Ucm>;
  static auto* const chain = new std::vector<Ucm*>;
  const MutexLock lock(*mutex);
  for (const std::string& path : UcmPaths()) {
    // This waits for a copy that is still loading, and keeps it loaded.
    void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) continue;
    const auto [entry, is_new] = known->try_emplace(library, Ucm{library});
    if (!is_new) continue;
    AddUcm(*chain, &entry->second);
    if (entry->second.report != ucm_vm_munmap) ShareCudaHooks(entry->second);
  }
}

// Changes whenever a copy patches mmap, which it does first. Unlike a look at the loaded libraries
// this takes no lock, which a forked child might find held.
uint64_t MmapFingerprint() {
  static const void* const code = dlsym(dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD), "mmap");
  const auto* words = static_cast<const volatile uint64_t*>(code);
  return words[0] + words[1];
}

// Our copy has just loaded, and taken the hooks from any other.
[[gnu::constructor]] void KeepEarlierUcxSeeingUnmapping() { KeepUcxSeeingUnmapping(); }

}  // namespace

void KeepUcxSeeingUnmapping() {
  static std::atomic<uint64_t> last;
  const uint64_t now = MmapFingerprint();
  if (now == last) return;
  AddNewUcms();
  last = now;
}

bool UcxSeesUnmapping() {
  KeepUcxSeeingUnmapping();
  const ucm_event_callback_t ignore = [](ucm_event_type_t, ucm_event_t*, void*) {};
  // Setting a handler installs the hooks, unless the user has turned them off.
  static const bool sees =
      ucm_set_event_handler(UCM_EVENT_MREMAP, kAfterTheCall, ignore, nullptr) == UCS_OK &&
      ucm_test_events(UCM_EVENT_VM_UNMAPPED) == UCS_OK;
  return sees;
}

bool UcxCopiesAreEntangled() {
  KeepUcxSeeingUnmapping();
  return copies_are_entangled;
}

}  // namespace tensorferry
