// Finds out what is wrong with a TLS set-up. gRPC only logs that, or says that a socket closed.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"

#include "base/clock.h"
#include "base/net/network.h"
#include "tensorferry/options.h"

namespace tensorferry {

// One of OpenSSL's objects, with the function that frees it.
template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// The files' contents, any of which may be empty.
struct TlsPem {
  std::string_view ca;
  std::string_view cert;
  std::string_view key;
};

// `paths` is for the errors.
absl::Status CheckPem(const TlsPem& pem, const TlsOptions& paths);

struct TlsTrial {
  enum Outcome { kUnknown, kNotTls, kServerRejected, kCallerRejected, kWorks };

  Outcome outcome = kUnknown;
  std::string issuer = {};  // The common name that the server's certificate claims for its issuer.
  std::string detail = {};
};

// Tries a handshake with a gRPC server whose certificate should have `name`, and sends no data.
// `address` is numeric. An empty `pem.ca` stands for the system's authorities if `system_ca` is
// set.
TlsTrial TryTls(const HostPort& address, const std::string& name, const TlsPem& pem, bool system_ca,
                const WaitLimit& wait_limit);

}  // namespace tensorferry
