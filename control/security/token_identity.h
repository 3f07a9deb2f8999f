// The TLS identity that a token stands for. docs/formats.md gives the derivation, which other
// releases and other gRPC clients rely on.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace tensorferry {

// The common name of every token's authority, and the name in every certificate that one signs.
inline constexpr char kTokenAuthorityName[] = "Tensorferry token authority 1";
inline constexpr char kTokenServerName[] = "tensorferry";

// All are PEM.
struct TokenIdentity {
  std::string authority;  // Its signature differs between processes, but its key does not.
  std::string cert;       // For a server.
  std::string key;        // That certificate's, which is random.
};

// The first call with each token takes 32 MiB and about a tenth of a second. Any thread may call.
absl::StatusOr<TokenIdentity> IdentityOfToken(const std::string& token);

}  // namespace tensorferry
