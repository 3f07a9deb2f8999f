// Finds out what is wrong with a TLS set-up. gRPC only logs that, or says that a socket closed.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"

#include "base/net/network.h"
#include "tensorferry/options.h"

namespace tensorferry {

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
  std::string detail = {};
};

// Tries a handshake with a gRPC server whose certificate should have `name`, and sends no data.
TlsTrial TryTls(const HostPort& server, const std::string& name, const TlsPem& pem);

}  // namespace tensorferry
