#pragma once

#include <sys/types.h>

#include <optional>

#include "absl/status/statusor.h"

#include "base/net/network.h"

namespace tensorferry {

// Asks the kernel whose a TCP socket of this host is, and accepts only this process's user and
// root. Addresses are numeric. Not thread-safe.
class SocketOwners {
 public:
  static absl::StatusOr<SocketOwners> Open();

  // UNAUTHENTICATED if another user listens at `address`, and UNAVAILABLE if nobody does.
  absl::Status CheckListener(const HostPort& address);
  // Likewise for the end at `caller` of a connection to `server`.
  absl::Status CheckCaller(const HostPort& caller, const HostPort& server);

 private:
  explicit SocketOwners(FileDescriptor kernel) : kernel_(std::move(kernel)) {}

  // Nothing if there is no socket in that TCP state.
  absl::StatusOr<std::optional<uid_t>> Find(const HostPort& local, const HostPort& remote,
                                            int state);

  FileDescriptor kernel_;
};

// For a kernel that does not tell, such as a sandbox's.
absl::Status OwnersUnknown();

}  // namespace tensorferry
