#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"

#include "tensorferry/options.h"

namespace tensorferry {
namespace {

std::string Variable(const std::string& suffix) {
  const char* value = std::getenv(("TENSORFERRY_" + suffix).c_str());
  return value == nullptr ? "" : std::string(absl::StripAsciiWhitespace(value));
}

// A misspelling must not turn a guard off.
bool IsOn(const std::string& value) {
  bool on = true;
  if (value.empty() || absl::EqualsIgnoreCase(value, "off")) return false;
  return !absl::SimpleAtob(value, &on) || on;
}

}  // namespace

Credentials Credentials::FromEnvironment() {
  return {Variable("TOKEN"),
          Variable("TOKEN_FILE"),
          {Variable("TLS_CA"), Variable("TLS_CERT"), Variable("TLS_KEY"),
           Variable("TLS_SERVER_NAME"), IsOn(Variable("TLS_MUTUAL"))}};
}

}  // namespace tensorferry
