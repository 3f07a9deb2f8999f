#pragma once

#include <memory>
#include <vector>

#include "runtime/weights/fetch/pending_update.h"
#include "runtime/weights/fetch/read_task.h"
#include "runtime/weights/fetch/repair.h"

namespace tensorferry {

// Receives and checks what would turn the caller's tensors into one version. It only reads them.
class Prefetching : public ReadTask {
 public:
  Prefetching(MemberContext member, ReadRequest request, const PrefetchOptions& options)
      : ReadTask("prefetch", std::move(member), std::move(request)), options_(options) {}

  // Valid once it has succeeded.
  const std::shared_ptr<PendingUpdate>& update() const { return update_; }

 private:
  absl::Status Read(Sources& sources, const WaitLimit& wait_limit) override;
  void OnEnd(const absl::Status& status) override;

  absl::Status ReadPatches(Sources& sources, const WaitLimit& wait_limit);
  absl::Status AskForPatches(Sources& sources, uint64_t base, const std::vector<Piece>& pieces,
                             const WaitLimit& wait_limit);
  absl::Status OnPatches(std::vector<ReceivedPatch> patches);
  absl::Status Stage(Sources& sources, const WaitLimit& wait_limit);

  const PrefetchOptions options_;
  const std::shared_ptr<PendingUpdate> update_ = std::make_shared<PendingUpdate>();
  std::vector<Piece> whole_;
  std::vector<BlockRun> differing_;
};

}  // namespace tensorferry
