#include "telemetry/event.h"

#include <array>

namespace tensorferry {

std::string_view NameOf(Activity activity) {
  constexpr std::array kNames = {"call",       "send",        "receive", "read", "write",
                                 "serve_read", "serve_write", "fetch",   "step", "part",
                                 "op",         "task",        "rpc"};
  const auto number = static_cast<size_t>(activity);
  return number < kNames.size() ? kNames[number] : "other";  // A newer release may know more.
}

}  // namespace tensorferry
