// Blocking TCP sockets over IPv4, on which every wait has a limit. Errors are thrown.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "base/status.h"
#include "base/system.h"
#include "perf/common/checked.h"

namespace tensorferry::baselines {

// Passes on a system call's result, unless it failed.
template <typename Result>
Result CheckedCall(Result result, const char* what) {
  if (result < 0) Check(ErrnoError(what));
  return result;
}

FileDescriptor Listen(const std::string& host, int port);
int PortOf(const FileDescriptor& listener);
FileDescriptor Accept(const FileDescriptor& listener);
FileDescriptor Connect(const std::string& host, int port);

void SendAll(int socket, std::span<const std::byte> bytes);
// Returns false if the other end hung up first.
bool ReceiveAll(int socket, std::span<std::byte> bytes);

}  // namespace tensorferry::baselines
