#include <sys/mman.h>

#include <csignal>

#include "tests/conformance/test_memory.h"

namespace tensorferry {
namespace {

constexpr size_t kTrapSize = 64 << 10;
uint8_t* trap = nullptr;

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
  mprotect(trap, kTrapSize, PROT_NONE);
  struct sigaction action {};
  action.sa_flags = static_cast<int>(SA_RESETHAND);
  action.sa_handler = [](int) {
    raise(SIGSTOP);
    mprotect(trap, kTrapSize, PROT_READ | PROT_WRITE);
  };
  sigaction(SIGSEGV, &action, nullptr);
}

bool TrapsWork() { return true; }

}  // namespace tensorferry
