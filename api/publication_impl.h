#pragma once

#include <atomic>
#include <memory>

#include "api/session_impl.h"
#include "base/limits.h"
#include "base/ownership.h"

namespace tensorferry {

inline absl::Status CheckPublishedName(std::string_view name) {
  return CheckSize("the name", name.size(), kMaxPublishedNameSize);
}

struct Publication::Impl {
  Impl(SessionRef ref, std::shared_ptr<OfferedVersion> version)
      : ref(std::move(ref)), version(std::move(version)) {}
  ~Impl() {
    if (!ref.forked() && !DrainsByItself()) Retire({absl::ZeroDuration()});
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  size_t Retire(const CallOptions& options) {
    if (ref.forked()) return 0;
    tensorferry::Retire(ref.context(), version,
                        {After(ref.TimeoutOf(options.timeout)), options.cancel});
    if (version->offer.borrowed() && !unmapped.exchange(true)) {
      ref.runtime->UnmapInPeers(GpuExtentsOf(version->shards()));
    }
    MemoryOwner memory;  // These two are freed after the lock is released.
    std::shared_ptr<SnapshotMemory> snapshot;
    const ProgressEngine::Lock lock(*ref.engine());
    memory.swap(version->memory);
    snapshot.swap(version->snapshot);
    return version->revoked_fetches();
  }

  // A snapshot that `keep` has retired uses none of the caller's memory, so its readers may finish.
  bool DrainsByItself() const {
    const ProgressEngine::Lock lock(*ref.engine());
    return version->grace_deadline && !version->offer.borrowed();
  }

  const SessionRef ref;
  const std::shared_ptr<OfferedVersion> version;
  std::atomic<bool> unmapped = false;
};

}  // namespace tensorferry
