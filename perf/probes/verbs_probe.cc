// Preloaded into any program that uses UCX, this counts what it asks of the card, and can make the
// network seem long. compare/rdma/probe.py drives it.

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include <infiniband/verbs.h>
#include <ucp/api/ucp.h>

#include "perf/probes/marks.h"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

namespace tensorferry {

using Counter = std::atomic<uint64_t>;

struct AddressRange {
  uint64_t start, size;
  bool Holds(uint64_t address) const { return address - start < size; }
};

#pragma GCC visibility push(default)
extern "C" {
Counter probe_messages, probe_message_bytes, probe_gets, probe_direct_bytes;
Counter probe_keys, probe_registrations, probe_empty_polls;
AddressRange probe_source, probe_destination;
std::atomic<uint64_t> probe_one_way_ns, probe_idle_sleep_ns;
}
#pragma GCC visibility pop

namespace {

using Clock = std::chrono::steady_clock;

// RTLD_NEXT would miss a library that Python loaded, and wheels add a hash to their libraries'
// names.
void* FindOriginal(const char* library, const char* name) {
  const char* path = library;
  const auto match = [](dl_phdr_info* loaded, size_t, void* data) {
    const char*& wanted = *static_cast<const char**>(data);
    if (std::strstr(loaded->dlpi_name, wanted) == nullptr) return 0;
    wanted = loaded->dlpi_name;
    return 1;
  };
  if (dl_iterate_phdr(match, static_cast<void*>(&path)) == 0) std::abort();
  return dlsym(dlopen(path, RTLD_LAZY | RTLD_NOLOAD), name);
}

#define FERRY_ORIGINAL(library, name) \
  static const auto original = reinterpret_cast<decltype(&name)>(FindOriginal(library, #name))

ibv_context_ops provider;  // Every device of the guest has the same one.

int PostSend(ibv_qp* queue, ibv_send_wr* first, ibv_send_wr** refused) {
  // UCX uses its other queues only to connect and to keep alive.
  for (ibv_send_wr* work = first; work != nullptr && queue->qp_type == IBV_QPT_RC;
       work = work->next) {
    const bool get = work->opcode == IBV_WR_RDMA_READ;
    const bool message = work->opcode == IBV_WR_SEND || work->opcode == IBV_WR_SEND_WITH_IMM ||
                         work->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    probe_gets += get;
    probe_messages += message;
    for (int i = 0; i < work->num_sge; ++i) {
      const ibv_sge& part = work->sg_list[i];
      if (message) probe_message_bytes += part.length;
      if (get && probe_source.Holds(work->wr.rdma.remote_addr) &&
          probe_destination.Holds(part.addr)) {
        probe_direct_bytes += part.length;
      }
    }
  }
  return provider.post_send(queue, first, refused);
}

std::mutex held_mutex;
std::map<ibv_cq*, std::deque<std::pair<Clock::time_point, ibv_wc>>> held;
std::atomic<int> held_count;

// A message arrives after one way. A get ends, and a send is acknowledged, after both.
int PollCompletions(ibv_cq* queue, int most, ibv_wc* completions) {
  const int fresh = provider.poll_cq(queue, most, completions);
  const std::chrono::nanoseconds one_way(probe_one_way_ns);
  if (fresh < 0 || (one_way.count() == 0 && held_count == 0)) return fresh;
  const std::lock_guard lock(held_mutex);
  auto& waiting = held[queue];
  const Clock::time_point now = Clock::now();
  for (int i = 0; i < fresh; ++i) {
    const int ways = (completions[i].opcode & IBV_WC_RECV) != 0 ? 1 : 2;
    waiting.emplace_back(now + ways * one_way, completions[i]);
  }
  int due = 0;
  for (; due < most && !waiting.empty() && waiting.front().first <= now; waiting.pop_front())
    completions[due++] = waiting.front().second;
  held_count += fresh - due;
  return due;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Posting and polling are inline functions, which call through this table.
ibv_context* ibv_open_device(ibv_device* device) {
  FERRY_ORIGINAL("/libibverbs", ibv_open_device);
  ibv_context* context = original(device);
  if (context == nullptr) return nullptr;
  provider = context->ops;
  context->ops.post_send = PostSend;
  context->ops.poll_cq = PollCompletions;
  return context;
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* start, size_t size, uint64_t iova, unsigned access) {
  FERRY_ORIGINAL("/libibverbs", ibv_reg_mr_iova2);
  ++probe_registrations;
  return original(domain, start, size, iova, access);
}

ibv_mr* ibv_reg_mr_iova(ibv_pd* domain, void* start, size_t size, uint64_t iova, int access) {
  return ibv_reg_mr_iova2(domain, start, size, iova, access);
}

ibv_mr* ibv_reg_mr(ibv_pd* domain, void* start, size_t size, int access) {
  return ibv_reg_mr_iova2(domain, start, size, reinterpret_cast<uintptr_t>(start), access);
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* domain, uint64_t offset, size_t size, uint64_t iova, int fd,
                          int access) {
  FERRY_ORIGINAL("/libibverbs", ibv_reg_dmabuf_mr);
  ++probe_registrations;
  return original(domain, offset, size, iova, fd, access);
}

ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h endpoint, const void* packed, ucp_rkey_h* key) {
  FERRY_ORIGINAL("/libucp", ucp_ep_rkey_unpack);
  ++probe_keys;
  return original(endpoint, packed, key);
}

// Nothing would wake a sleeper for a completion that is held here.
ucs_status_t ucp_worker_arm(ucp_worker_h worker) {
  FERRY_ORIGINAL("/libucp", ucp_worker_arm);
  return held_count > 0 ? UCS_ERR_BUSY : original(worker);
}

// The second empty poll in a row can sleep, so that waiting takes next to no instructions.
unsigned ucp_worker_progress(ucp_worker_h worker) {
  FERRY_ORIGINAL("/libucp", ucp_worker_progress);
  static std::atomic<bool> was_empty;
  const unsigned events = original(worker);
  probe_empty_polls += events == 0;
  if (was_empty.exchange(events == 0) && events == 0)
    std::this_thread::sleep_for(std::chrono::nanoseconds(probe_idle_sleep_ns));
  return events;
}

void probe_count_instructions(bool on) {
  [[maybe_unused]] static const void* const marks = [] {
    constexpr int kReturn = 0xc3;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    void* page = mmap(reinterpret_cast<void*>(kStartMark), 2, PROT_READ | PROT_WRITE | PROT_EXEC,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    if (page == MAP_FAILED) std::abort();
    return std::memset(page, kReturn, 2);
  }();
  reinterpret_cast<void (*)()>(on ? kStartMark : kStopMark)();  // NOLINT(performance-no-int-to-ptr)
}
}
#pragma GCC visibility pop

}  // namespace tensorferry
