// What the simulated driver offers beyond CUDA. Tests find it with dlsym.
#pragma once

#include <atomic>
#include <cstdint>

namespace tensorferry::simulated {

struct Controls {
  // Counts.
  std::atomic<int64_t> events_recorded = 0;
  std::atomic<int64_t> copies = 0;
  std::atomic<int64_t> kernels = 0;
  std::atomic<int64_t> bytes_through_host = 0;  // Also between GPUs without peer access.
  std::atomic<int64_t> blocking_calls = 0;      // That wait for a stream or for the whole device.
  std::atomic<int64_t> contexts = 0;
  std::atomic<int64_t> device_bytes = 0;
  std::atomic<int64_t> pinned_bytes = 0;
  std::atomic<int64_t> ipc_mappings = 0;   // Of plain and of virtual memory.
  std::atomic<int64_t> imports = 0;        // How many of those were ever made.
  std::atomic<int64_t> registrations = 0;  // Of device memory with an RDMA card.

  // While set, no queued work runs.
  std::atomic<bool> stalled = false;
  // If not 0, the process stops itself when it has copied or registered this many bytes.
  std::atomic<int64_t> freeze_after_bytes = 0;
  // Queued work fails from now on, as after a fault in a kernel.
  std::atomic<bool> faulted = false;
  std::atomic<int64_t> capacity = int64_t{16} << 30;
  std::atomic<bool> refuses_ipc = false;
  std::atomic<bool> refuses_registration = false;

  // Ways in which drivers and hosts differ. DriverRules checks the defaults against a real driver.
  // A call that waits for the whole GPU holds up the other threads' calls, bar plain queries.
  std::atomic<bool> waits_hold_the_lock = true;
  std::atomic<bool> loading_waits = true;
  std::atomic<bool> allocating_waits = false;   // And opening a peer's memory.
  std::atomic<bool> has_context_events = true;  // False before CUDA 12.5.
  std::atomic<bool> registers_host_memory = true;
  std::atomic<bool> has_peer_access = true;
  std::atomic<bool> imports_descriptors = true;
  // All streams share a queue, as with CUDA_DEVICE_MAX_CONNECTIONS=1.
  std::atomic<bool> has_one_queue = false;

  // Faults for the tests to catch. With the first, a caller's stream is not waited for. With the
  // second, an address keeps its buffer id when it is freed and allocated again.
  std::atomic<bool> ignores_earlier_work = false;
  std::atomic<bool> repeats_buffer_ids = false;
};

inline constexpr char kControlsSymbol[] = "tensorferry_simulated_controls";

}  // namespace tensorferry::simulated
