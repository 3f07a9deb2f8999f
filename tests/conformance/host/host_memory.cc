#include <sys/mman.h>

#include <atomic>
#include <csignal>

#include "tests/conformance/test_memory.h"

namespace tensorferry {
namespace {

constexpr size_t kTrapSize = 64 << 10;
uint8_t* trap = nullptr;
std::atomic<bool> sprung = false;

// Several streams' threads may reach the trap. The later ones fault again until it has opened.
void OnSegmentationFault(int /*signal*/, siginfo_t* info, void* /*context*/) {
  const auto* address = static_cast<uint8_t*>(info->si_addr);
  if (address < trap || address >= trap + kTrapSize) {
    std::signal(SIGSEGV, SIG_DFL);
  } else if (!sprung.exchange(true)) {
    raise(SIGSTOP);
    mprotect(trap, kTrapSize, PROT_READ | PROT_WRITE);
  }
}

}  // namespace

bool TensorsAreOnGpu() { return false; }

Future<void> TestSession::Send(std::string_view name, const TensorView& tensor,
                               const SendOptions& options) {
  return Session::Send(name, tensor, options);
}

Future<void> TestSession::Send(std::string_view name, const TensorGroup& group,
                               const SendOptions& options) {
  return Session::Send(name, group, options);
}

Future<Message> TestSession::Recv(std::string_view name, const RecvOptions& options) {
  return Session::Recv(name, options);
}

Future<Message> TestSession::Recv(std::string_view name, const TensorView& out,
                                  const RecvOptions& options) {
  return Session::Recv(name, out, options);
}

Future<Message> TestSession::Recv(std::string_view name, const TensorGroup& out,
                                  const RecvOptions& options) {
  return Session::Recv(name, out, options);
}

void CheckMemoryAfterTest() {}

void SetTrap(uint8_t* memory, size_t offset) {
  trap = memory + offset;
  sprung = false;
  mprotect(trap, kTrapSize, PROT_NONE);
  struct sigaction action {};
  action.sa_flags = SA_SIGINFO;
  action.sa_sigaction = OnSegmentationFault;
  sigaction(SIGSEGV, &action, nullptr);
}

bool TrapsWork() { return true; }

}  // namespace tensorferry
