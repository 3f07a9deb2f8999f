#include "runtime/rendezvous/send_operation.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"

#include "base/limits.h"
#include "runtime/rendezvous/rendezvous.h"

namespace tensorferry {

absl::Status CheckDistinctNames(const TensorGroup& group) {
  absl::flat_hash_set<absl::string_view> names(group.size());
  for (const auto& [name, tensor] : group) {
    if (!names.insert(name).second)
      return Invalid("the group has two tensors named ", Quoted(name));
  }
  return absl::OkStatus();
}

std::string DescribeKey(const Key& key) {
  return key.step == 0 ? Quoted(key.name)
                       : absl::StrCat(Quoted(key.name), " (step ", key.step, ")");
}

SendOperation::SendOperation(std::shared_ptr<ProgressEngine> engine, Key&& key,
                             const std::string& meta)
    : Operation(std::move(engine)) {
  envelope.key = std::move(key);
  envelope.kind = Envelope::Kind::kEndOfStream;
  if (!meta.empty()) envelope.meta = meta;
}

absl::Status SendOperation::SetTensors(const TensorView& tensor, Locator& locator) {
  envelope.kind = Envelope::Kind::kTensor;
  return Add("", tensor, locator);
}

absl::Status SendOperation::SetTensors(const TensorGroup& group, Locator& locator) {
  envelope.kind = Envelope::Kind::kGroup;
  FERRY_RETURN_IF_ERROR(CheckCount("tensors in the message", group.size(), kMaxTensorsInMessage));
  envelope.tensors.reserve(group.size());
  for (const auto& [name, tensor] : group) {
    if (absl::Status status = Add(name, tensor, locator); !status.ok())
      return WithContext(Quoted(name), status);
  }
  return CheckDistinctNames(group);
}

absl::Status SendOperation::SetStructure(const std::string& structure) {
  if (structure.empty()) return absl::OkStatus();
  if (envelope.kind != Envelope::Kind::kGroup) return Invalid("only a group has a structure");
  envelope.structure = structure;
  return absl::OkStatus();
}

absl::Status SendOperation::Add(const std::string& name, const TensorView& tensor,
                                Locator& locator) {
  FERRY_ASSIGN_OR_RETURN(StridedBytes bytes, StridedBytes::From(tensor, Access::kRead));
  // Tensor by tensor, so that the sum cannot overflow.
  envelope.payload_size += bytes.size();
  FERRY_RETURN_IF_ERROR(CheckSize("the message", envelope.payload_size, kMaxMessageSize));
  FERRY_ASSIGN_OR_RETURN(Gpu * gpu, locator.Locate(tensor.device, bytes));
  payload.Append(std::move(bytes), gpu);
  TensorSpec& spec = envelope.tensors.emplace_back();
  if (!name.empty()) spec.name = name;
  spec.dtype = tensor.dtype;
  spec.shape = tensor.shape;
  spec.origin = tensor.origin;
  if (std::find(devices_.begin(), devices_.end(), tensor.device) == devices_.end()) {
    devices_.push_back(tensor.device);
  }
  envelope.source_device = devices_.size() == 1 ? std::optional(tensor.device) : std::nullopt;
  return absl::OkStatus();
}

absl::Status SendOperation::CheckDevices(const DeviceManager& devices) const {
  for (DeviceId id : devices_) FERRY_RETURN_IF_ERROR(devices.Find(id).status());
  return absl::OkStatus();
}

std::optional<int64_t> SendOperation::step() const {
  return is_end() ? std::nullopt : std::optional(envelope.key.step);
}

void SendOperation::OnPeerPresent() {
  if (channel_ != nullptr) return;
  if (absl::Status status = CheckPeerDevice(); !status.ok()) return OnSent(status, false);
  if (!peer().ended_streams.Contains(envelope.key.name)) {
    if (is_end()) peer().ended_streams.Set(envelope.key.name, {});
  } else if (!is_end()) {
    return OnSent(absl::FailedPreconditionError("this worker has ended that stream"), false);
  }
  envelope.destination_device = peer_device();
  channel_ = &rendezvous().ChannelTo(peer());
  channel_->Send(*this);
}

void SendOperation::OnPeerLost(const absl::Status& status) {
  if (channel_ == nullptr) OnSent(status, false);
}

void SendOperation::Interrupt(const absl::Status& status, const absl::Status& for_peer) {
  if (channel_ == nullptr) return OnSent(status, false);
  if (!settled()) channel_->Withdraw(*this, status, for_peer);
}

void SendOperation::OnSent(const absl::Status& status, bool may_have_arrived) {
  Finish(status.ok() ? status : WithDelivery(status, may_have_arrived));
}

std::string SendOperation::Describe() const {
  return absl::StrCat(is_end() ? "end " : "send ", DescribeKey(envelope.key), " to");
}

absl::Status SendOperation::AsRefusal(const absl::Status& status) const {
  return WithDelivery(status, /*may_have_arrived=*/false);
}

}  // namespace tensorferry
