#pragma once

#include <functional>
#include <memory>

#include "dataplane/backends/socket/run_list.h"
#include "dataplane/backends/socket/send_queue.h"
#include "dataplane/backends/socket/splicer.h"
#include "dataplane/backends/socket/stream.h"

namespace tensorferry {

// Writes a SendQueue's batches to one socket, and reads their acknowledgements.
class SendStream final : public Stream {
 public:
  // Without a splicer it lends no pages. `on_demand_changed` is called in the loop.
  SendStream(Setup setup, std::shared_ptr<SendQueue> queue, size_t route, size_t slot,
             std::shared_ptr<Splicer> splicer, std::function<void()> on_demand_changed);
  ~SendStream() override { queue_->RemoveTaker(taker_); }

  SendQueue::Taker& taker() const { return taker_; }

 private:
  absl::StatusOr<bool> TakeTurn(bool readable) override;
  void OnEnd() override;
  absl::Status ReadAcknowledgements();
  // Whether the queue had one.
  absl::StatusOr<bool> BeginBatch();
  // Each moves on in the batch, and returns by how many bytes. The last two need its gates.
  absl::StatusOr<size_t> Write();
  absl::StatusOr<size_t> WriteInPlace();
  absl::StatusOr<size_t> WriteCopy();

  const std::shared_ptr<SendQueue> queue_;
  const std::shared_ptr<Splicer> splicer_;
  SendQueue::Taker& taker_;
  const std::function<void()> on_demand_changed_;

  Batch batch_;  // What is left of it.
  uint64_t unsent_limit_ = 0;
  RunList runs_;
  ByteBuffer scratch_;
  uint64_t acknowledgement_ = 0;
  size_t acknowledgement_size_ = 0;  // Read so far.
};

}  // namespace tensorferry
