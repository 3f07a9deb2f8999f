#pragma once

#include <ucm/api/ucm.h>

#include <atomic>
#include <memory>

#include "absl/status/statusor.h"
#include <ucp/api/ucp.h>

#include "base/system.h"

namespace tensorferry {

// UCX's cache keeps memory pinned after it was unmapped, until the context next registers
// something. So shortly after memory is unmapped, this registers one byte, on UCX's background
// thread.
//
// UCX has a setting for that, RCACHE_MAX_UNRELEASED. But it acts only at some later unmapping, and
// changes the cache without the lock under which the context looks things up in it.
class UcxCacheSweeper {
 public:
  // `context` must be shared among threads, and outlive the result.
  static absl::StatusOr<std::unique_ptr<UcxCacheSweeper>> Start(ucp_context_h context);

  UcxCacheSweeper(ucp_context_h context, FileDescriptor timer)
      : context_(context), timer_(std::move(timer)) {}
  ~UcxCacheSweeper();

 private:
  static void OnUnmapped(ucm_event_type_t type, ucm_event_t* event, void* self);
  void Sweep();

  ucp_context* const context_;
  const FileDescriptor timer_;
  const ForkGuard fork_guard_;
  std::atomic<size_t> unmapped_ = 0;  // Bytes since the last sweep, counted until the timer is set.
  char scratch_ = 0;
};

}  // namespace tensorferry
