// Publishing and retiring versions, in step with the master's directory. These functions block.
#pragma once

#include <memory>

#include "runtime/weights/member_context.h"
#include "runtime/weights/publish/offered_version.h"

namespace tensorferry {

// Lists the version in the directory and returns its rank there. After an error, retire it.
absl::StatusOr<uint64_t> Offer(const MemberContext& member,
                               const std::shared_ptr<OfferedVersion>& version,
                               const WaitLimit& wait_limit);

// A publisher's checked arguments.
struct PublishRequest {
  std::vector<LocalShard> shards;
  GpuEvents earlier_work;
  std::optional<SnapshotOptions> snapshot;  // Unset: borrow.
  std::optional<int> keep;
};

// Gives `version` its shards and offers it; its offer must have a name and number. Then retires the
// versions beyond `keep`, without waiting for their readers. After an error, retire `version`.
absl::Status Publish(const MemberContext& member, const std::shared_ptr<OfferedVersion>& version,
                     PublishRequest request, const WaitLimit& wait_limit);

// Gives readers until the limit, fails the rest, and waits until the memory is free. Repeatable.
void Retire(const MemberContext& member, const std::shared_ptr<OfferedVersion>& version,
            const WaitLimit& wait_limit);

}  // namespace tensorferry
