#include "absl/strings/strip.h"

#include "api/token_authority.h"
#include "base/status.h"
#include "cli/commands.h"
#include "control/security/token_identity.h"

namespace tensorferry {

absl::Status ShowAuthority(const Credentials& credentials, Console& console) {
  FERRY_ASSIGN_OR_RETURN(const std::string pem, internal::TokenAuthority(credentials));
  console.Report(std::string(absl::StripSuffix(pem, "\n")),
                 {{"certificate", pem}, {"server_name", kTokenServerName}});
  return absl::OkStatus();
}

}  // namespace tensorferry
