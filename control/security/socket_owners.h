#pragma once

#include <sys/types.h>

#include <optional>

#include "absl/status/statusor.h"

#include "base/net/network.h"

namespace tensorferry {

// Asks the kernel which user owns a local TCP socket, and accepts only this process's user and
// root. Addresses are numeric. One thread may use it at a time.
class SocketOwners {
 public:
  static absl::StatusOr<SocketOwners> Open();

  // UNAUTHENTICATED if another user listens at `address`, and UNAVAILABLE if nobody does.
  absl::Status CheckListener(const HostPort& address);
  // Likewise for the end at `caller` of a connection to `server`.
  absl::Status CheckCaller(const HostPort& caller, const HostPort& server);

 private:
  explicit SocketOwners(FileDescriptor kernel) : kernel_(std::move(kernel)) {}

  // Returns nothing if there is no such socket in that TCP state.
  absl::StatusOr<std::optional<uid_t>> Find(const HostPort& local, const HostPort& remote,
                                            int state);

  FileDescriptor kernel_;
};

// The error for a kernel that does not report owners, such as a sandbox's.
absl::Status OwnersUnknown();

}  // namespace tensorferry
