#include "runtime/rendezvous/receive_operation.h"

#include "absl/container/flat_hash_map.h"

#include "base/status.h"
#include "base/text.h"
#include "devices/blocking_ops.h"
#include "runtime/rendezvous/rendezvous.h"
#include "runtime/rendezvous/send_operation.h"
#include "tensor/dtype.h"

namespace tensorferry {
namespace {

bool Agree(const std::optional<DeviceId>& a, const std::optional<DeviceId>& b) {
  return !a || !b || *a == *b;
}

std::string DescribeSpec(const TensorSpec& spec) { return DescribeTensor(spec.dtype, spec.shape); }

absl::Status Misfit(const std::string& sent, const std::string& wanted) {
  return WithHint(Invalid("the message has ", sent, " but the destination has ", wanted),
                  "the message can still be received");
}

}  // namespace

absl::Status ReceiveOperation::SetDestination(const TensorView& out, Locator& locator) {
  destination_kind_ = Envelope::Kind::kTensor;
  return Add("", out, locator);
}

absl::Status ReceiveOperation::SetDestination(const TensorGroup& out, Locator& locator) {
  destination_kind_ = Envelope::Kind::kGroup;
  destinations_.reserve(out.size());
  for (const auto& [name, tensor] : out) {
    if (absl::Status status = Add(name, tensor, locator); !status.ok())
      return WithContext(Quoted(name), status);
  }
  FERRY_RETURN_IF_ERROR(CheckDistinctNames(out));
  std::vector<Destination> all;
  all.reserve(out.size());
  for (const Buffer& each : destinations_) all.push_back({each.spec.name, &each.bytes});
  FERRY_ASSIGN_OR_RETURN(ties_, CheckDestinations(all));
  return absl::OkStatus();
}

absl::Status ReceiveOperation::Add(const std::string& name, const TensorView& out,
                                   Locator& locator) {
  FERRY_ASSIGN_OR_RETURN(StridedBytes bytes, StridedBytes::From(out, Access::kWrite));
  FERRY_ASSIGN_OR_RETURN(Gpu * gpu, locator.Locate(out.device, bytes));
  Buffer& buffer = destinations_.emplace_back();
  if (!name.empty()) buffer.spec.name = name;
  buffer.spec.dtype = out.dtype;
  buffer.spec.shape = out.shape;
  buffer.device = out.device;
  buffer.bytes = std::move(bytes);
  buffer.gpu = gpu;
  return absl::OkStatus();
}

absl::Status ReceiveOperation::BindDevices(const DeviceManager& devices,
                                           const std::string& device) {
  devices_ = &devices;
  if (!device.empty()) {
    FERRY_ASSIGN_OR_RETURN(const DeviceName name, DeviceName::Parse(device));
    FERRY_ASSIGN_OR_RETURN(const Device* found, devices.Find(name));
    if (found != nullptr) device_ = found->id;
  }
  for (const Buffer& destination : destinations_) {
    FERRY_RETURN_IF_ERROR(devices.Find(destination.device).status());
    if (device_ && *device_ != destination.device) {
      return Invalid("the destination is on ", ToString(destination.device), ", not ",
                     ToString(*device_));
    }
  }
  return absl::OkStatus();
}

bool ReceiveOperation::Accepts(const Envelope& envelope) const {
  return Agree(peer_device(), envelope.source_device) &&
         Agree(device_, envelope.destination_device);
}

absl::Status ReceiveOperation::Prepare(Peer& source, const Envelope& envelope) {
  if (peer().is_anyone) chosen_source_ = source.shared_from_this();
  if (message_.source != source.text) message_.source = source.text;
  if (!envelope.meta.empty()) message_.meta = envelope.meta;
  if (!envelope.structure.empty()) message_.structure = envelope.structure;
  message_.is_group = envelope.kind == Envelope::Kind::kGroup;
  if (!earlier_work_.empty()) payload_.earlier_work = earlier_work_;
  return destination_kind_ ? FitDestinations(envelope) : Allocate(envelope);
}

absl::Status ReceiveOperation::FitDestinations(const Envelope& envelope) {
  const auto group_of = [](size_t count) { return absl::StrCat("a group of ", count); };
  if (envelope.kind != destination_kind_) {
    return message_.is_group
               ? Misfit(group_of(envelope.tensors.size()), DescribeSpec(destinations_[0].spec))
               : Misfit(DescribeSpec(envelope.tensors[0]), group_of(destinations_.size()));
  }
  // Filled only if the two ends list their tensors in different orders.
  absl::flat_hash_map<absl::string_view, const Buffer*> by_name;
  for (size_t i = 0; i < envelope.tensors.size(); ++i) {
    const TensorSpec& sent = envelope.tensors[i];
    const Buffer* destination = i < destinations_.size() ? &destinations_[i] : nullptr;
    if (destination == nullptr || destination->spec.name != sent.name) {
      if (by_name.empty()) {
        for (const Buffer& each : destinations_) by_name[each.spec.name] = &each;
      }
      destination = by_name[sent.name];
    }
    if (destination == nullptr) return Misfit(Quoted(sent.name), "no tensor of that name");
    if (destination->spec.dtype != sent.dtype || destination->spec.shape != sent.shape) {
      return Misfit((message_.is_group ? Quoted(sent.name) + " as " : "") + DescribeSpec(sent),
                    DescribeSpec(destination->spec));
    }
    payload_.Append(destination->bytes, destination->gpu);
  }
  if (envelope.tensors.size() == destinations_.size()) {
    if (!ties_.empty()) AddTies(envelope);
    return absl::OkStatus();
  }
  absl::flat_hash_set<absl::string_view> sent_names;
  for (const TensorSpec& sent : envelope.tensors) sent_names.insert(sent.name);
  const auto* extra =
      std::find_if(destinations_.begin(), destinations_.end(),
                   [&](const auto& each) { return !sent_names.contains(each.spec.name); });
  return Misfit(group_of(envelope.tensors.size()), extra == destinations_.end()
                                                       ? group_of(destinations_.size())
                                                       : Quoted(extra->spec.name) + " as well");
}

void ReceiveOperation::AddTies(const Envelope& envelope) {
  absl::flat_hash_map<absl::string_view, uint64_t> offsets;
  uint64_t offset = 0;
  for (const TensorSpec& sent : envelope.tensors) {
    offsets[sent.name] = offset;
    offset += CheckedByteSize(SizeOf(sent.dtype), sent.shape).value_or(0);
  }
  for (const Tie& tie : ties_) {
    const std::string& first = destinations_[tie.first].spec.name;
    const std::string& other = destinations_[tie.other].spec.name;
    payload_.AddTie({offsets[first], offsets[other], destinations_[tie.first].bytes.size()},
                    TieError(first, other));
  }
}

absl::StatusOr<ByteBuffer> ReceiveOperation::CopyBytes() const {
  FERRY_RETURN_IF_ERROR(payload_.CheckMemory(0, payload_.size()));
  ByteBuffer bytes;
  std::byte* to = nullptr;
  try {
    to = bytes.Extend(payload_.size()).data();
  } catch (const std::bad_alloc&) {
    return Error(absl::StatusCode::kResourceExhausted, "cannot allocate ",
                 FormatByteSize(payload_.size()));
  }
  for (uint64_t offset = 0; offset < payload_.size();) {
    const uint64_t length = payload_.StretchAt(offset, Gpu::kStageSize);
    if (Gpu* gpu = payload_.GpuAt(offset)) {
      FERRY_ASSIGN_OR_RETURN(const GpuBuffer stage,
                             gpu->AllocateStaging(length, Gpu::Place::kPinnedHost));
      const auto copy = gpu->CopyOut({payload_.LayoutAt(offset, length), Layout(stage.bytes)});
      FERRY_RETURN_IF_ERROR(AwaitGpu(*copy, {}).status());
      std::ranges::copy(stage.bytes, to + offset);
    } else {
      payload_.Pack(offset, {to + offset, length});
    }
    offset += length;
  }
  return bytes;
}

absl::Status ReceiveOperation::Allocate(const Envelope& envelope) {
  FERRY_ASSIGN_OR_RETURN(
      const Device* device,
      devices_->Find(device_.value_or(envelope.destination_device.value_or(DeviceId()))));
  // The kernel would grant the host more than it has, and kill the process as the bytes came.
  const bool beyond_host = device->gpu == nullptr && envelope.payload_size > PhysicalMemory();
  if (beyond_host || envelope.payload_size > allocation_limit_) {
    return WithHint(Error(absl::StatusCode::kResourceExhausted, "cannot allocate ",
                          FormatByteSize(envelope.payload_size),
                          beyond_host ? ": this host has " : ": the worker's allocation_limit is ",
                          FormatByteSize(beyond_host ? PhysicalMemory() : allocation_limit_)),
                    "the message can still be received into a buffer");
  }
  if (device->gpu == nullptr) {
    for (const TensorSpec& spec : envelope.tensors) {
      FERRY_ASSIGN_OR_RETURN(Tensor tensor, device->Allocate(spec.dtype, spec.shape, spec.origin));
      FERRY_RETURN_IF_ERROR(AddResult(spec.name, std::move(tensor), nullptr));
    }
    return absl::OkStatus();
  }
  // Allocating can wait for the GPU, so the pull waits for it as for the work on a stream.
  allocating_ = std::make_shared<Allocation>(Allocation{device->gpu});
  const auto allocate = [device = Device{device->id, device->memory, device->gpu, nullptr},
                         specs = envelope.tensors, weak = std::weak_ptr(allocating_)] {
    TensorsByName tensors;
    for (const TensorSpec& spec : specs) {
      if (weak.expired()) break;
      FERRY_ASSIGN_OR_RETURN(Tensor tensor, device.Allocate(spec.dtype, spec.shape, spec.origin));
      tensors.emplace_back(spec.name, std::move(tensor));
    }
    if (const auto allocation = weak.lock()) allocation->tensors = std::move(tensors);
    return absl::OkStatus();
  };
  const auto added = std::make_shared<GpuEvent>();
  payload_.earlier_work.push_back(added);
  allocation_wait_.Start(engine(), {device->gpu->Post(allocate)},
                         [this, added](absl::Status status) {
                           if (status.ok()) status = AddAllocated();
                           added->End(std::move(status));
                         });
  return absl::OkStatus();
}

absl::Status ReceiveOperation::AddAllocated() {
  const std::shared_ptr<Allocation> allocation = std::exchange(allocating_, nullptr);
  for (auto& [name, tensor] : allocation->tensors) {
    FERRY_RETURN_IF_ERROR(AddResult(name, std::move(tensor), allocation->gpu));
  }
  return absl::OkStatus();
}

absl::Status ReceiveOperation::AddResult(const std::string& name, Tensor tensor, Gpu* gpu) {
  FERRY_ASSIGN_OR_RETURN(StridedBytes bytes, StridedBytes::From(tensor.view(), Access::kWrite));
  payload_.Append(std::move(bytes), gpu);
  if (message_.is_group) {
    message_.group.emplace_back(name, std::move(tensor));
  } else {
    message_.tensor = std::move(tensor);
  }
  return absl::OkStatus();
}

void ReceiveOperation::Unprepare() {
  allocation_wait_.Cancel();
  allocating_.reset();
  payload_ = {};
  message_ = {};
}

void ReceiveOperation::Complete(const absl::Status& status) {
  if (matched_ == nullptr) return End(status);
  if (status.ok()) relay_ = matched_->relay();
  std::exchange(matched_, nullptr)->ReleaseDestination(Settle(status));
}

std::function<void(const absl::Status&)> ReceiveOperation::Settle(const absl::Status& status) {
  settled_ = true;
  return [this, status](const absl::Status& last_writes)
             REQUIRES_ENGINE { End(status.ok() ? last_writes : status); };
}

void ReceiveOperation::End(const absl::Status& outcome) {
  settled_ = true;
  if (!outcome.ok()) Unprepare();
  Finish(outcome);
  if (chosen_source_ != nullptr) engine().Retire(std::move(chosen_source_));
}

void ReceiveOperation::OnPeerPresent() {
  if (settled_) return;
  if (absl::Status status = CheckPeerDevice(); !status.ok()) return Interrupt(status, status);
  if (message_.source.empty()) message_.source = peer().text;  // Saves doing so on arrival.
  rendezvous().LinkTo(peer());                                 // So that its death is noticed.
}

void ReceiveOperation::OnPeerLost(const absl::Status& status) {
  // An eager message has arrived whole, so it no longer needs its sender.
  if (!settled_ && (matched_ == nullptr || !matched_->eager())) Interrupt(status, status);
}

void ReceiveOperation::Interrupt(const absl::Status& status, const absl::Status& for_peer) {
  if (!settled_) return rendezvous().matches().Cancel(*this, status, for_peer);
  if (const std::shared_ptr<RelayedPull> relay = relay_.lock())
    engine().Defer([relay]() REQUIRES_ENGINE { relay->Close(); });
}

std::string ReceiveOperation::Describe() const {
  return absl::StrCat("receive ", DescribeKey(key_), " from");
}

std::string ReceiveOperation::DescribePeer() const {
  return filter_ != nullptr ? Quoted(filter_->text()) : peer().text;
}

std::string ReceiveOperation::DescribeNearMiss() const {
  return settled_ || matched_ != nullptr ? "" : rendezvous().matches().DescribeNearMiss(*this);
}

std::string ReceiveOperation::DescribeWait() const {
  if (settled_) return "its buffer is still in use, by the GPU or by a peer";
  if (allocating_ != nullptr) return "its GPU memory was still being allocated";
  if (matched_ != nullptr && matched_->waits_for_stream()) {
    return "the work before it on its stream has not finished";
  }
  return matched_ != nullptr ? "the message was announced, but its bytes have not all come"
                             : "no such message has been sent";
}

}  // namespace tensorferry
