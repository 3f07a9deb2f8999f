#pragma once

#include <memory>
#include <optional>

#include "dataplane/link/receive_channel.h"
#include "devices/device_manager.h"
#include "devices/locator.h"
#include "runtime/rendezvous/operation.h"
#include "runtime/rendezvous/worker_filter.h"
#include "tensorferry/session.h"

namespace tensorferry {

// Receives one message: into the caller's buffers if it is given any, or else into new ones.
class ReceiveOperation : public Operation {
 public:
  ReceiveOperation(std::shared_ptr<ProgressEngine> engine, Key&& key, size_t allocation_limit)
      : Operation(std::move(engine)), key_(std::move(key)), allocation_limit_(allocation_limit) {}

  // Before Begin. `device` is the caller's choice, or empty.
  absl::Status SetDestination(const TensorView& out, Locator& locator);
  absl::Status SetDestination(const TensorGroup& out, Locator& locator);
  void WaitFor(GpuEvents earlier_work) { earlier_work_ = std::move(earlier_work); }
  absl::Status BindDevices(const DeviceManager& devices, const std::string& device);

  // For a receive from any source.
  void SetFilter(WorkerFilter filter) {
    filter_ = std::make_unique<WorkerFilter>(std::move(filter));
  }
  bool TakesFrom(const Peer& source) const REQUIRES_ENGINE {
    return peer().is_anyone ? filter_ == nullptr || filter_->Matches(source.name)
                            : &peer() == &source;
  }

  // The destination, if it is a single tensor.
  const StridedBytes& lone_destination() const { return destinations_[0].bytes; }
  const Key& key() const { return key_; }
  const Message& message() const { return message_; }
  Tensor TakeTensor() { return std::exchange(message_.tensor, {}); }
  // For Rendezvous::PutBack, once the receive is done.
  absl::StatusOr<ByteBuffer> CopyBytes() const;
  bool has_source() const REQUIRES_ENGINE { return message_ticket_ != 0 && !put_back_; }
  // Null the second time.
  absl::StatusOr<std::shared_ptr<Peer>> TakeSource() REQUIRES_ENGINE {
    if (std::exchange(put_back_, true)) return nullptr;
    std::shared_ptr<Peer> source = source_.lock();
    if (source != nullptr && !source->forgotten) return source;
    return absl::FailedPreconditionError("its sender departed too long ago");
  }
  // Whether it has its bytes, and only waits for peers that read them.
  bool is_relaying() const REQUIRES_ENGINE { return !relay_.expired(); }
  bool has_message() const REQUIRES_ENGINE { return matched_ != nullptr; }

  std::optional<int64_t> step() const override { return key_.step; }
  Summary Summarise() const override REQUIRES_ENGINE {
    return {Activity::kReceive, payload_.size(), &key_, chosen_source_.get()};
  }
  void OnPeerPresent() override REQUIRES_ENGINE;
  void OnPeerLost(const absl::Status& status) override REQUIRES_ENGINE;
  void Interrupt(const absl::Status& status, const absl::Status& for_peer) override REQUIRES_ENGINE;

 private:
  friend class MatchTable;

  struct Buffer {
    TensorSpec spec;
    DeviceId device;
    StridedBytes bytes;
    Gpu* gpu;
  };

  using TensorsByName = decltype(Message::group);
  // Results that a thread of their GPU is allocating.
  struct Allocation {
    Gpu* gpu;
    TensorsByName tensors = {};
  };

  // Whether the devices that both ends named agree.
  bool Accepts(const Envelope& envelope) const REQUIRES_ENGINE;
  // Points `payload_` at the memory for that message's bytes.
  absl::Status Prepare(Peer& source, const Envelope& envelope) REQUIRES_ENGINE;
  absl::Status FitDestinations(const Envelope& envelope);
  void AddTies(const Envelope& envelope);
  absl::Status Allocate(const Envelope& envelope) REQUIRES_ENGINE;
  absl::Status AddAllocated();
  absl::Status AddResult(const std::string& name, Tensor tensor, Gpu* gpu);
  void Unprepare();
  void Complete(const absl::Status& status) REQUIRES_ENGINE;
  // Fixes the outcome. Call the result once the buffers are free, to end the receive.
  std::function<void(const absl::Status&)> Settle(const absl::Status& status) REQUIRES_ENGINE;
  void End(const absl::Status& outcome) REQUIRES_ENGINE;
  absl::Status Add(const std::string& name, const TensorView& out, Locator& locator);
  std::string Describe() const override;
  std::string DescribeWait() const override REQUIRES_ENGINE;
  std::string DescribeNearMiss() const override REQUIRES_ENGINE;
  std::string DescribePeer() const override REQUIRES_ENGINE;

  const Key key_;
  const size_t allocation_limit_;
  std::optional<Envelope::Kind> destination_kind_;  // Unset: allocate.
  absl::InlinedVector<Buffer, 1> destinations_;
  std::vector<Tie> ties_;  // Destinations that are the same memory.
  const DeviceManager* devices_ = nullptr;
  std::optional<DeviceId> device_;
  std::unique_ptr<WorkerFilter> filter_;
  GpuEvents earlier_work_;
  Payload payload_;
  Message message_;
  std::shared_ptr<Allocation> allocating_;  // Until its tensors are in `payload_`.
  GpuWait allocation_wait_;
  std::shared_ptr<Peer> chosen_source_ GUARDED_BY_ENGINE;  // For a receive from any source.
  std::weak_ptr<RelayedPull> relay_ GUARDED_BY_ENGINE;     // Once it has the whole message.
  bool settled_ GUARDED_BY_ENGINE = false;  // The outcome is fixed, but writes may go on.

  // MatchTable's state.
  uint64_t ticket_ GUARDED_BY_ENGINE = 0;
  std::unique_ptr<IncomingMessage> matched_ GUARDED_BY_ENGINE;  // While its bytes are coming.
  Peer* matched_from_ GUARDED_BY_ENGINE = nullptr;
  bool overtaken_ GUARDED_BY_ENGINE = false;  // A later message on this key was delivered.
  // The message or end of stream that this receive consumed, for PutBack.
  std::weak_ptr<Peer> source_ GUARDED_BY_ENGINE;
  bool put_back_ GUARDED_BY_ENGINE = false;
  uint64_t message_ticket_ GUARDED_BY_ENGINE = 0;
  Envelope envelope_ GUARDED_BY_ENGINE;
};

}  // namespace tensorferry
