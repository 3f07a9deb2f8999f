// Where the suite's tensors are. host_memory.cc leaves them where the tests put them, and
// tests/cuda/mirrored_memory.cc moves them to a GPU. A program links one of the two.
#pragma once

#include <cstdint>
#include <string_view>

#include "tensorferry/session.h"

namespace tensorferry {

bool TensorsAreOnGpu();

class TestSession : public Session {
 public:
  explicit TestSession(Session session) : Session(std::move(session)) {}

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): they move tensors to the GPU.
  Future<void> Send(std::string_view name, const TensorView& tensor, const SendOptions& options);
  Future<void> Send(std::string_view name, const TensorGroup& group, const SendOptions& options);
  Future<Message> Recv(std::string_view name, const RecvOptions& options);
  Future<Message> Recv(std::string_view name, const TensorView& out, const RecvOptions& options);
  Future<Message> Recv(std::string_view name, const TensorGroup& out, const RecvOptions& options);
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)
};

// Checks what a test could not see for itself.
void CheckMemoryAfterTest();

// Freezes the process, once, when a transfer of `memory` gets to about `offset`.
void SetTrap(uint8_t* memory, size_t offset);
bool TrapsWork();

#define SKIP_WITHOUT_TRAPS() \
  if (!TrapsWork()) GTEST_SKIP() << "a real GPU's copy cannot be made to stop the process"

}  // namespace tensorferry
