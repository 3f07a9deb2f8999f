#pragma once

#include <memory>
#include <string>

#include "runtime/pools/opened_pool.h"

namespace tensorferry {

// Asks an owner for a pool's layout, behind one future. It keeps itself alive until it is done.
class PoolOpening : public Completion, public std::enable_shared_from_this<PoolOpening> {
 public:
  PoolOpening(const std::shared_ptr<ProgressEngine>& engine, std::string name, std::string owner);

  // Call one of these two, once.
  void Begin(SessionPort& port, absl::Duration timeout) REQUIRES_ENGINE;
  void Refuse(const absl::Status& status, std::string_view session);

  void Interrupt(const absl::Status& status, const absl::Status& for_peer) override REQUIRES_ENGINE;
  // What it points to is valid once this has succeeded.
  std::shared_ptr<const OpenedPool> pool() const { return pool_; }

 private:
  absl::Status TakeAnswer() REQUIRES_ENGINE;

  const std::string name_;
  const std::string owner_;
  const std::shared_ptr<PeerCall> call_;
  const std::shared_ptr<OpenedPool> pool_ = std::make_shared<OpenedPool>();
};

}  // namespace tensorferry
