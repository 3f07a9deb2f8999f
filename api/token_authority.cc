#include "api/token_authority.h"

#include "base/status.h"
#include "control/security/token_identity.h"
#include "control/security/trust.h"

namespace tensorferry::internal {

absl::StatusOr<std::string> TokenAuthority(const Credentials& credentials) {
  FERRY_ASSIGN_OR_RETURN(const std::string token, LoadToken(credentials));
  if (token.empty()) return Invalid("there is no token: set TENSORFERRY_TOKEN or --token-file");
  FERRY_ASSIGN_OR_RETURN(TokenIdentity identity, IdentityOfToken(token));
  return std::move(identity.authority);
}

}  // namespace tensorferry::internal
