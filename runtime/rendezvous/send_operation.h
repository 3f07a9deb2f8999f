#pragma once

#include <memory>

#include "dataplane/link/send_channel.h"
#include "devices/device_manager.h"
#include "devices/locator.h"
#include "runtime/rendezvous/operation.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

// Sends a tensor or a group. If SetTensors is never called, it sends an end-of-stream mark.
class SendOperation : public Operation, public OutgoingMessage {
 public:
  SendOperation(std::shared_ptr<ProgressEngine> engine, Key&& key, const std::string& meta);

  // Before Begin.
  absl::Status SetTensors(const TensorView& tensor, Locator& locator);
  absl::Status SetTensors(const TensorGroup& group, Locator& locator);
  absl::Status SetStructure(const std::string& structure);  // After the tensors.
  absl::Status CheckDevices(const DeviceManager& devices) const;

  std::optional<int64_t> step() const override;
  Summary Summarise() const override {
    return {is_end() ? Activity::kCall : Activity::kSend, relayed ? 0 : envelope.payload_size,
            is_end() ? nullptr : &envelope.key};
  }
  void OnPeerPresent() override REQUIRES_ENGINE;
  void OnPeerLost(const absl::Status& status) override REQUIRES_ENGINE;
  void Interrupt(const absl::Status& status, const absl::Status& for_peer) override REQUIRES_ENGINE;

 private:
  absl::Status Add(const std::string& name, const TensorView& tensor, Locator& locator);
  bool is_end() const { return envelope.kind == Envelope::Kind::kEndOfStream; }
  void OnSent(const absl::Status& status, bool may_have_arrived) override REQUIRES_ENGINE;
  std::string Describe() const override;
  std::string DescribeWait() const override REQUIRES_ENGINE {
    return OutgoingMessage::DescribeWait();
  }
  absl::Status AsRefusal(const absl::Status& status) const override;

  absl::InlinedVector<DeviceId, 1> devices_;
  // Once the channel has the message, only the channel ends the operation.
  SendChannel* channel_ GUARDED_BY_ENGINE = nullptr;
};

// Refuses a group in which two tensors have one name.
absl::Status CheckDistinctNames(const TensorGroup& group);

// `"x"`, or `"x" (step 3)`.
std::string DescribeKey(const Key& key);

}  // namespace tensorferry
