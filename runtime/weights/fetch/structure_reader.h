#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "runtime/weights/call_waiter.h"
#include "runtime/weights/structures.h"

namespace tensorferry {

// Gets all the structures of one version instance: each from a publisher that has it, or all from
// one replica. It lives on the stack of a fetch's thread.
class StructureReader {
 public:
  using ByChecksum = std::map<uint64_t, Structures>;
  using OnFailure = std::function<void(const v1::Source&, const absl::Status&)>;

  // `known` are those of an earlier version, which need not come again.
  StructureReader(const MemberContext& member, const v1::Edition& instance, ByChecksum known,
                  OnFailure on_failure);

  // Asks the instance's `usable` sources, in that order. Nothing if they do not have them all.
  absl::StatusOr<std::optional<Structures>> Read(std::vector<const v1::Source*> usable,
                                                 const WaitLimit& wait_limit);
  // Those that this instance's sources have, for the next version.
  ByChecksum TakeKnown();

 private:
  // Nothing while some are missing.
  std::optional<Structures> Gather() const;
  // Asks for what nobody is being asked for, or with `again` for all that is missing.
  void AskMore(bool again);
  void Ask(const v1::Source& source, std::vector<std::string> received);
  absl::Status Take(const v1::Source& source, std::vector<std::string> received,
                    const std::string& answer);

  const MemberContext& member_;
  const v1::Edition& instance_;
  const OnFailure on_failure_;
  ByChecksum known_;
  std::vector<const v1::Source*> unasked_;
  std::map<uint64_t, int> calls_by_checksum_;
  CallWaiter calls_;
};

}  // namespace tensorferry
