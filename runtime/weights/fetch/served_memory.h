// What a worker offers from memory that it is about to overwrite.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/weights/member_context.h"
#include "runtime/weights/publish/offered_version.h"

namespace tensorferry {

using Replicas = std::vector<std::shared_ptr<OfferedVersion>>;

// The replicas that writing `out` would overwrite. Fails if it would overwrite published tensors,
// unless they are of the instance `written`.
absl::StatusOr<Replicas> ReplicasIn(const MemberContext& member, const std::vector<LocalShard>& out,
                                    std::optional<uint64_t> written = {});

// Gives their readers a few seconds.
void RetireReplicas(const MemberContext& member, const Replicas& replicas,
                    const WaitLimit& wait_limit);

}  // namespace tensorferry
