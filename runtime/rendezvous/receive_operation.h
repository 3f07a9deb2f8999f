#pragma once

#include <memory>
#include <optional>

#include "dataplane/link/receive_channel.h"
#include "devices/device_manager.h"
#include "devices/locator.h"
#include "runtime/rendezvous/operation.h"
#include "tensorferry/session.h"

namespace tensorferry {

inline constexpr char kStillReceivable[] = "; the message can still be received";

// Receives one message: into the caller's buffers if it is given any, or else into new ones.
class ReceiveOperation : public Operation {
 public:
  ReceiveOperation(std::shared_ptr<ProgressEngine> engine, Key key, size_t allocation_limit)
      : Operation(std::move(engine)), key_(std::move(key)), allocation_limit_(allocation_limit) {}

  // These need no lock.
  absl::Status SetDestination(const TensorView& out, Locator& locator);
  absl::Status SetDestination(const TensorGroup& out, Locator& locator);
  void WaitFor(GpuEvents earlier_work) { earlier_work_ = std::move(earlier_work); }

  // `device` is the caller's choice, or empty.
  absl::Status BindDevices(const DeviceManager& devices, const std::string& device);

  // Of a destination that is one tensor.
  const StridedBytes& lone_destination() const { return destinations_[0].bytes; }
  const Key& key() const { return key_; }
  const Message& message() const { return message_; }
  Tensor TakeTensor() { return std::exchange(message_.tensor, {}); }
  // For putting back what it has taken, once it is done. Only the first needs no lock.
  absl::StatusOr<ByteBuffer> CopyBytes() const;
  bool has_source() const { return source_ != nullptr; }
  Peer* TakeSource() { return std::exchange(source_, nullptr); }
  bool has_message() const { return matched_ != nullptr; }

  std::optional<int64_t> step() const override { return key_.step; }
  Summary Summarise() const override {
    return {Activity::kReceive, payload_.size(), &key_, chosen_source_.get()};
  }
  void OnPeerPresent() override;
  void OnPeerLost(const absl::Status& status) override;
  void Interrupt(const absl::Status& status, const absl::Status& for_peer) override;

 private:
  friend class MatchTable;

  struct Buffer {
    TensorSpec spec;
    DeviceId device;
    StridedBytes bytes;
    Gpu* gpu;
  };

  // Whether the devices that both ends named agree.
  bool Accepts(const Envelope& envelope) const;
  // Makes `payload_` the place for that message's bytes.
  absl::Status Prepare(Peer& source, const Envelope& envelope);
  absl::Status FitDestinations(const Envelope& envelope);
  void AddTies(const Envelope& envelope);
  absl::Status Allocate(const Envelope& envelope);
  void Unprepare();
  void Complete(const absl::Status& status);
  // Settles it. The result ends it, and is to be called once its buffers are free.
  std::function<void(const absl::Status&)> Settle(const absl::Status& status);
  void End(const absl::Status& outcome);
  absl::Status Add(const std::string& name, const TensorView& out, Locator& locator);
  std::string Describe() const override;
  std::string DescribeWait() const override;

  const Key key_;
  const size_t allocation_limit_;
  std::optional<Envelope::Kind> destination_kind_;  // Unset: allocate.
  absl::InlinedVector<Buffer, 1> destinations_;
  std::vector<Tie> ties_;  // Among those.
  const DeviceManager* devices_ = nullptr;
  std::optional<DeviceId> device_;
  GpuEvents earlier_work_;
  Payload payload_;
  Message message_;
  std::shared_ptr<Peer> chosen_source_;  // If it takes from any.
  bool settled_ = false;                 // It may still wait for writes to its buffers to end.

  // The match table's.
  uint64_t ticket_ = 0;
  std::unique_ptr<Arrival> matched_;
  Peer* matched_from_ = nullptr;
  // Of the message or end of stream that it has taken, and that no other receive would see.
  Peer* source_ = nullptr;
  uint64_t message_ticket_ = 0;
  Envelope envelope_;
  bool overtaken_ = false;  // A later message on its key has been delivered.
};

}  // namespace tensorferry
