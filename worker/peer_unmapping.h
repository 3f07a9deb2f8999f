#pragma once

#include <memory>
#include <vector>

#include "dataplane/link/link_manager.h"
#include "runtime/rendezvous/completion.h"

namespace tensorferry {

// Has peers unmap GPU memory, so that its owner can free it. It is done after a second at most,
// since a peer's GPU may be waiting for the owner. It cannot be cancelled.
class PeerUnmapping : public Completion, public std::enable_shared_from_this<PeerUnmapping> {
 public:
  explicit PeerUnmapping(std::shared_ptr<ProgressEngine> engine)
      : Completion(std::move(engine)),
        patience_(this->engine(), [this]() REQUIRES_ENGINE { Finish(); }) {}

  // Call it once, for the memory that holds `extents`.
  void Begin(LinkManager& links, const std::vector<MutableBytes>& extents) REQUIRES_ENGINE {
    if (extents.empty()) return Finish();
    patience_.Set(After(absl::Seconds(1)));
    links.Unmap(extents, std::make_shared<UnmapHold::element_type>(
                             [self = shared_from_this()]() REQUIRES_ENGINE { self->Finish(); }));
  }
  void Interrupt(const absl::Status&, const absl::Status&) override {}

 private:
  void Finish() REQUIRES_ENGINE {
    patience_.Cancel();
    if (!done()) Conclude(absl::OkStatus());
  }

  ProgressEngine::Timer patience_;
};

}  // namespace tensorferry
