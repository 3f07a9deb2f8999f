#include "dataplane/wire/envelope.h"

#include "base/limits.h"
#include "tensor/dtype.h"

namespace tensorferry {
namespace {

constexpr uint8_t kNoDevice = 0xff;

void WriteDevice(FrameWriter& frame, std::optional<DeviceId> device) {
  frame.Put(device ? static_cast<uint8_t>(device->type) : kNoDevice);
  if (device) frame.Put<int32_t>(device->index);
}

std::optional<DeviceId> ReadDevice(FrameReader& frame) {
  const auto type = frame.Get<uint8_t>();
  if (type == kNoDevice) return std::nullopt;
  return DeviceId{static_cast<DeviceType>(type), frame.Get<int32_t>()};
}

// Most are empty, and assigning even that takes a call.
void ReadText(FrameReader& frame, std::string& empty) {
  if (const std::string_view text = frame.GetText(); !text.empty()) empty = text;
}

bool ReadInto(Envelope& envelope, FrameReader& frame) {
  using Kind = Envelope::Kind;
  envelope.key = Key::Read(frame);
  envelope.kind = frame.Get<Kind>();
  envelope.source_device = ReadDevice(frame);
  envelope.destination_device = ReadDevice(frame);
  ReadText(frame, envelope.meta);
  if (envelope.kind == Kind::kGroup) ReadText(frame, envelope.structure);
  if (frame.GetFlag()) envelope.relay_id = frame.Get<uint64_t>();
  const auto count = frame.Get<uint32_t>();
  if (count > kMaxTensorsInMessage) return false;
  if (envelope.kind != Kind::kGroup && count != (envelope.kind == Kind::kEndOfStream ? 0 : 1))
    return false;
  for (uint32_t i = 0; i < count && frame.ok(); ++i) {
    TensorSpec& tensor = envelope.tensors.emplace_back();
    ReadText(frame, tensor.name);
    tensor.dtype = frame.Get<DType>();
    tensor.origin = frame.Get<Origin>();
    tensor.shape.resize(frame.Get<uint8_t>());
    for (int64_t& extent : tensor.shape) extent = frame.Get<int64_t>();
    const absl::StatusOr<uint64_t> size = CheckedByteSize(SizeOf(tensor.dtype), tensor.shape);
    if (SizeOf(tensor.dtype) == 0 || !size.ok() ||
        __builtin_add_overflow(envelope.payload_size, *size, &envelope.payload_size)) {
      return false;
    }
  }
  if (envelope.kind == Kind::kCall && frame.GetFlag())
    envelope.answer_pull = frame.GetPullOptions();
  return frame.ok() && envelope.kind <= Kind::kCall && envelope.CheckLimits().ok();
}

}  // namespace

absl::Status Key::CheckLimits() const { return CheckSize("the name", name.size(), kMaxNameSize); }

Key Key::Read(FrameReader& frame) { return {std::string(frame.GetText()), frame.Get<int64_t>()}; }

void Key::Write(FrameWriter& frame) const { frame.PutText(name).Put(step); }

void Envelope::Write(FrameWriter& frame) const {
  key.Write(frame);
  frame.Put(kind);
  WriteDevice(frame, source_device);
  WriteDevice(frame, destination_device);
  frame.PutText(meta);
  if (kind == Kind::kGroup) frame.PutText(structure);
  frame.Put<uint8_t>(relay_id != 0 ? 1 : 0);
  if (relay_id != 0) frame.Put(relay_id);
  frame.Put(static_cast<uint32_t>(tensors.size()));
  for (const TensorSpec& tensor : tensors) {
    frame.PutText(tensor.name)
        .Put(tensor.dtype)
        .Put(tensor.origin)
        .Put(static_cast<uint8_t>(tensor.shape.size()));
    for (int64_t extent : tensor.shape) frame.Put(extent);
  }
  if (kind != Kind::kCall) return;
  frame.Put<uint8_t>(answer_pull ? 1 : 0);
  if (answer_pull) frame.Put(*answer_pull);
}

std::optional<Envelope> Envelope::Read(FrameReader& frame) {
  std::optional<Envelope> envelope(std::in_place);
  if (!ReadInto(*envelope, frame)) envelope.reset();
  return envelope;
}

absl::Status Envelope::CheckLimits() const {
  FERRY_RETURN_IF_ERROR(key.CheckLimits());
  FERRY_RETURN_IF_ERROR(kind == Kind::kCall
                            ? CheckSize("the list of blocks or shards", meta.size(), kMaxCallSize)
                            : CheckSize("the metadata", meta.size(), kMaxMetaSize));
  FERRY_RETURN_IF_ERROR(
      CheckSize("the structure with its plain values", structure.size(), kMaxStructureSize));
  FERRY_RETURN_IF_ERROR(CheckCount("tensors in the message", tensors.size(), kMaxTensorsInMessage));
  FERRY_RETURN_IF_ERROR(CheckSize("the message", payload_size, kMaxMessageSize));
  size_t described = 0;
  for (const TensorSpec& tensor : tensors) {
    FERRY_RETURN_IF_ERROR(CheckSize("a tensor's name", tensor.name.size(), kMaxNameSize));
    described += tensor.name.size() + sizeof(int64_t) * (tensor.shape.size() + 1);
  }
  // The rest of a frame is room for an eager payload.
  return CheckSize("the list of names and shapes", described, kMaxFrameBody / 2);
}

uint64_t CreditCost(const Envelope& envelope, size_t frame_size) {
  constexpr uint64_t kPerMessage = 512;
  return frame_size + kPerMessage + sizeof(TensorSpec) * envelope.tensors.size();
}

}  // namespace tensorferry
