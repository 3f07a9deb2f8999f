#include "dataplane/transport/ucx_variables.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

// UCX's lists: "all", "a,b", or "^a,b" for all but those.
class AllowList {
 public:
  explicit AllowList(const std::string& value) {
    absl::string_view text = value;
    negated_ = absl::ConsumePrefix(&text, "^") || text == "all";
    if (text != "all") names_ = absl::StrSplit(text, ',', absl::SkipEmpty());
  }

  bool allows_all() const { return negated_ && names_.empty(); }
  bool Allows(const std::vector<std::string>& aliases) const {
    const bool named = std::find_first_of(names_.begin(), names_.end(), aliases.begin(),
                                          aliases.end()) != names_.end();
    return named != negated_;
  }

 private:
  std::vector<std::string> names_;
  bool negated_ = false;
};

}  // namespace

std::optional<std::string> UcxVariable(const std::string& name) {
  const char* value = std::getenv(("UCX_" + name).c_str());
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}

bool UcxVariableIsOff(const std::string& name) {
  const std::string value = absl::AsciiStrToLower(UcxVariable(name).value_or(""));
  return value == "n" || value == "no" || value == "off" || value == "0";
}

bool UcxAllowsTransport(const std::vector<std::string>& names) {
  return AllowList(UcxVariable("TLS").value_or("all")).Allows(names);
}

std::string UcxNetDevices() { return UcxVariable("NET_DEVICES").value_or("all"); }

std::optional<std::vector<std::string>> UcxNetDevicesAmong(const std::vector<std::string>& present,
                                                           const std::string& value) {
  const AllowList list(value);
  if (list.allows_all()) return std::nullopt;
  std::vector<std::string> allowed;
  for (const std::string& name : present) {
    if (list.Allows({name, name.substr(0, name.find(':'))})) allowed.push_back(name);
  }
  return allowed;
}

void KeepUcxInterfaces(std::vector<std::string>& names) {
  // UCX_NET_DEVICES often lists only RDMA devices, and then says nothing about TCP.
  if (auto allowed = UcxNetDevicesAmong(names); allowed && !allowed->empty())
    names = *std::move(allowed);
}

absl::Status CheckUcxAllows(const std::vector<std::string>& names, std::string_view shown) {
  if (UcxAllowsTransport(names)) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition, "UCX_TLS=", Printable(*UcxVariable("TLS")),
               " leaves out ", Absl(shown));
}

}  // namespace tensorferry
