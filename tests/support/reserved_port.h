#pragma once

#include <string>

#include "base/net/network.h"
#include "perf/common/checked.h"

namespace tensorferry {

// A port that the kernel gives to nobody else, so that a server can stop there and start again
// while other tests run. It is bound but does not listen, so callers are refused in between.
class ReservedPort {
 public:
  explicit ReservedPort(const std::string& host = "127.0.0.1")
      : socket_(Checked(Bind({host, 0}, ReuseAddress::kYes))), address_{host, BoundPort(socket_)} {}

  int port() const { return address_.port; }
  std::string address() const { return address_.ToString(); }

 private:
  FileDescriptor socket_;
  HostPort address_;
};

}  // namespace tensorferry
