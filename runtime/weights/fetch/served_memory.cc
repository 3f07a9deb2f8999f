#include "runtime/weights/fetch/served_memory.h"

#include <algorithm>

#include "base/text.h"
#include "runtime/weights/publish/publishing.h"
#include "tensor/overlap.h"

namespace tensorferry {
namespace {

constexpr Nanos kReplicaDrain = std::chrono::seconds(5);

}  // namespace

absl::StatusOr<Replicas> ReplicasIn(const MemberContext& member, const std::vector<LocalShard>& out,
                                    std::optional<uint64_t> written) {
  const auto list = [](const WorkerSession& session)
                        REQUIRES_ENGINE { return session.publications->List(); };
  Replicas offered = member.With(list).value_or(Replicas());  // An ended session offers nothing.
  if (offered.empty()) return offered;
  const Footprint footprint = FootprintOfExtents(out);
  std::erase_if(offered, [&](const auto& version) {
    // A publisher may gather the rest of its version around its own shards.
    if (!version->offer.replica() && version->instance_id.load() == written) return true;
    return std::none_of(version->shards().begin(), version->shards().end(),
                        [&](const LocalShard& shard) { return footprint.Touches(shard.extent); });
  });
  for (const auto& version : offered) {
    if (version->offer.replica()) continue;
    return Error(absl::StatusCode::kFailedPrecondition, "this worker has published that memory as ",
                 Quoted(version->offer.name()), " version ", version->offer.version(),
                 "; retire it first");
  }
  return offered;
}

void RetireReplicas(const MemberContext& member, const Replicas& replicas,
                    const WaitLimit& wait_limit) {
  const WaitLimit drain{std::min(wait_limit.deadline, Now() + kReplicaDrain), wait_limit.cancel};
  for (const auto& replica : replicas) Retire(member, replica, drain);
}

}  // namespace tensorferry
