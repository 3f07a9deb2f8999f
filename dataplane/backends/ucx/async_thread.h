#pragma once

#include <memory>

#include "absl/status/statusor.h"

#include "base/system.h"

namespace tensorferry {

// Keeps UCX's one background thread running. UCX would otherwise start it whenever it needs it, and
// aborts if it cannot. The process's contexts share one of these.
class UcxAsyncThread {
 public:
  static absl::StatusOr<std::shared_ptr<UcxAsyncThread>> Get();

  explicit UcxAsyncThread(FileDescriptor watched) : watched_(std::move(watched)) {}
  ~UcxAsyncThread();

 private:
  // The thread runs while it has a descriptor to watch. Nothing ever signals this one.
  const FileDescriptor watched_;
  const ForkGuard fork_guard_;
};

}  // namespace tensorferry
