#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

#include "base/net/network.h"

namespace tensorferry {

// Serves a few read-only pages over plain HTTP, on the "ferry-metrics" thread, until the Monitoring
// that owns it destroys it.
class HttpServer {
 public:
  struct Page {
    std::string body;
    const char* type = "text/plain; charset=utf-8";
    int status = 200;
  };
  using Pages = std::map<std::string, std::function<Page()>>;

  // `address` is numeric.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const HostPort& address, Pages pages);

  virtual ~HttpServer() = default;
  virtual int port() const = 0;
};

}  // namespace tensorferry
