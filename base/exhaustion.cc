#include "base/exhaustion.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <future>
#include <latch>
#include <system_error>
#include <vector>

#include "base/clock.h"
#include "base/system.h"

namespace tensorferry {
namespace {

// What glibc maps to make one more thread's heap.
constexpr size_t kSpareAddressSpace = 128 << 20;

absl::Status CheckSpareAddressSpace() {
  void* spare = mmap(nullptr, kSpareAddressSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (spare == MAP_FAILED) return ExhaustionError(errno);
  munmap(spare, kSpareAddressSpace);
  return absl::OkStatus();
}

// A thread that has been joined counts against the limits until the kernel has removed it.
void AwaitRemoval(const std::vector<pid_t>& threads) {
  const WaitLimit wait_limit{Now() + std::chrono::seconds(1)};
  for (const pid_t thread : threads) {
    while (syscall(SYS_tgkill, getpid(), thread, 0) == 0 &&
           wait_limit.Pause(std::chrono::microseconds(50))) {
    }
  }
}

}  // namespace

absl::Status ExhaustionError(int error) {
  switch (error) {
    case EAGAIN:
      return absl::ResourceExhaustedError(
          "cannot start a thread; raise `ulimit -u`, the container's pids.max or `ulimit -v`");
    case EMFILE:
    case ENFILE:
      return absl::ResourceExhaustedError("too few descriptors are free; raise `ulimit -n`");
    case ENOMEM:
      return absl::ResourceExhaustedError(
          "too little memory or address space is free; see `ulimit -v`");
    default:
      return absl::ResourceExhaustedError(std::generic_category().message(error));
  }
}

absl::Status CatchExhaustion(absl::FunctionRef<void()> start) {
  try {
    start();
  } catch (const std::system_error& error) {
    return ExhaustionError(error.code().value());
  } catch (const std::bad_alloc&) {
    return ExhaustionError(ENOMEM);
  }
  return absl::OkStatus();
}

absl::Status StartThread(std::jthread& thread, const char* name,
                         std::function<void(const std::stop_token&)> run) {
  return CatchExhaustion([&] {
    thread = std::jthread([name, run = std::move(run)](const std::stop_token& stop) {
      pthread_setname_np(pthread_self(), name);
      run(stop);
    });
  });
}

absl::Status CheckRoomForDescriptors(int count) {
  std::vector<FileDescriptor> held;
  held.reserve(count);
  while (std::ssize(held) < count) {
    if (!held.emplace_back(eventfd(0, EFD_CLOEXEC)).valid()) return ExhaustionError(errno);
  }
  return absl::OkStatus();
}

absl::Status CheckRoomForThreads(int count) {
  std::vector<pid_t> ids;
  std::latch checked(1);
  std::vector<std::jthread> threads;
  // Checked before each thread too: glibc ends the process if a thread cannot allocate at all.
  absl::Status space = CheckSpareAddressSpace();
  absl::Status status = CatchExhaustion([&] {
    ids.reserve(count);
    for (; space.ok() && std::ssize(threads) < count; space = CheckSpareAddressSpace()) {
      std::promise<std::unique_ptr<pid_t>> started;
      auto id = started.get_future();
      threads.emplace_back([&checked, started = std::move(started)]() mutable {
        // Allocating makes glibc create this thread's heap, which a later thread then reuses.
        started.set_value(std::unique_ptr<pid_t>(
            new (std::nothrow) pid_t(static_cast<pid_t>(syscall(SYS_gettid)))));
        checked.wait();
      });
      if (const std::unique_ptr<pid_t> known = id.get()) ids.push_back(*known);
    }
  });
  status.Update(space);
  checked.count_down();
  threads.clear();
  AwaitRemoval(ids);
  return status;
}

}  // namespace tensorferry
