#include "base/config/transport_names.h"

#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {

std::string_view NameOf(Transport transport) {
  const char* name = NameOrNull(transport);
  return name != nullptr ? name : "unknown";
}

std::string_view NameOf(GpuPath path) {
  constexpr std::array kNames = {"none", "cuda_ipc", "gpudirect", "staged"};
  const auto index = static_cast<size_t>(path);
  return index < kNames.size() ? kNames[index] : "unknown";
}

absl::StatusOr<Transport> ParseTransport(std::string_view name) {
  for (Transport transport :
       {Transport::kAuto, Transport::kShm, Transport::kRdma, Transport::kTcp}) {
    if (absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(Absl(name)), Absl(NameOf(transport)))) {
      return transport;
    }
  }
  return Invalid(Quoted(name), " is not a transport; choose auto, rdma, shm or tcp");
}

}  // namespace tensorferry
