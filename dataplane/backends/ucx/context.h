#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include <ucp/api/ucp.h>

#include "dataplane/backends/ucx/log.h"
#include "dataplane/backends/ucx/memory_events.h"

namespace tensorferry {

class UcxCacheSweeper;

struct UcxVersion {
  unsigned major = 0;
  unsigned minor = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): the 0 that it means is the compiler's own.
  friend auto operator<=>(const UcxVersion&, const UcxVersion&) = default;
};

// From here on, UCX reads over several rails, and its versions work with each other.
inline constexpr UcxVersion kUcxWithNewProtocols = {1, 16};

// Of the library in this process, which may be newer than the headers.
UcxVersion LoadedUcxVersion();

// With UCX's own reason, if a UcxComplaints was made before the call that failed.
absl::Status UcxError(std::string_view what, ucs_status_t status);

struct UcxSetting {
  enum class Strength {
    kDefault,   // The user's variable wins.
    kDerived,   // It already takes the user's variable into account.
    kRequired,  // A promise rests on it. A variable that differs is overridden, with a warning.
  };

  std::string key;  // As in the environment, without "UCX_".
  std::string value;
  Strength strength;
};

// A UCP context. Its UCP workers and memory regions share it, and any thread may drop it.
class UcxContext {
 public:
  // RMA is for RDMA alone: elsewhere UCX emulates it without checking keys or bounds.
  enum Features { kMessagesOnly, kWithRma };

  static absl::StatusOr<std::shared_ptr<UcxContext>> Create(std::vector<UcxSetting> settings,
                                                            Features features = kMessagesOnly);

  explicit UcxContext(ucp_context_h handle);
  ~UcxContext();
  UcxContext(const UcxContext&) = delete;
  UcxContext& operator=(const UcxContext&) = delete;

  // Call it for each use, since whatever takes a context may consult its registration cache.
  ucp_context_h get() const {
    KeepUcxSeeingUnmapping();
    return handle_;
  }
  // Whether UCX's cache makes registering the same memory again cheap.
  bool caches() const { return sweeper_ != nullptr; }

 private:
  ucp_context_h handle_;
  std::unique_ptr<UcxCacheSweeper> sweeper_;  // If it caches registrations.
};

}  // namespace tensorferry
