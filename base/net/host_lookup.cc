#include "base/net/host_lookup.h"

#include <thread>

#include "base/exhaustion.h"

namespace tensorferry {

HostLookup::HostLookup(const HostPort& address) {
  std::jthread thread;
  const absl::Status started =
      StartThread(thread, "ferry-resolve", [state = state_, address](const std::stop_token&) {
        state->result = ResolveAll(address);
        state->finished.request_stop();
      });
  if (started.ok()) {
    thread.detach();
    return;
  }
  state_->result = started;
  state_->finished.request_stop();
}

}  // namespace tensorferry
