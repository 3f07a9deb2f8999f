// What a fetch verifies by checksums before it reads anything. A source that fails is excluded.
#pragma once

#include <vector>

#include "runtime/weights/fetch/sources.h"

namespace tensorferry {

// Fails if published shards overlap and differ. It compares only the targets that `assignments`
// read from a publisher, since a reader that serves has compared its own.
absl::Status CompareOverlaps(const MemberContext& member, Sources& sources,
                             const std::vector<Target>& targets,
                             const std::vector<Assignment>& assignments,
                             const WaitLimit& wait_limit);

// Fails unless each target's `tied_tensors` equal its own published tensor in every byte.
absl::Status CompareTiedTensors(const MemberContext& member, Sources& sources,
                                const std::vector<Target>& targets, const WaitLimit& wait_limit);

}  // namespace tensorferry
