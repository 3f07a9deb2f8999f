// Everything about a message except its tensors' bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"

#include "dataplane/wire/frame.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

// With the channel, which stands for session, source and destination, this is the rendezvous key.
struct Key {
  static Key Read(FrameReader& frame);
  void Write(FrameWriter& frame) const;
  absl::Status CheckLimits() const;

  friend bool operator==(const Key&, const Key&) = default;
  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const Key& key) {
    return Hash::combine(std::move(hash), key.name, key.step);
  }

  std::string name;
  int64_t step = 0;
};

struct TensorSpec {
  std::string name;  // Within a group.
  DType dtype = DType::kUInt8;
  Dims shape;
  Origin origin = Origin::kOther;
};

struct Envelope {
  // A call is the library's own: its metadata says what it is, and its bytes are one tensor.
  enum class Kind : uint8_t { kTensor, kGroup, kEndOfStream, kCall };

  // Nothing if the frame is malformed.
  static std::optional<Envelope> Read(FrameReader& frame);
  void Write(FrameWriter& frame) const;
  // Whether it is within the limits that a receiver accepts.
  absl::Status CheckLimits() const;

  Key key;
  Kind kind = Kind::kTensor;
  std::optional<DeviceId> source_device;
  std::optional<DeviceId> destination_device;
  std::string meta;
  std::string structure;  // Of a group.
  absl::InlinedVector<TensorSpec, 1> tensors;
  uint64_t payload_size = 0;
  // Of a broadcast that its receivers may relay: this copy's name among theirs. Otherwise 0.
  uint64_t relay_id = 0;
  // Of a call's request: the pull of its answer, which saves the answer a round trip.
  std::optional<PullOptions> answer_pull;
};

// What a message costs its channel's credit: its frame, and the receiver's bookkeeping for it.
uint64_t CreditCost(const Envelope& envelope, size_t frame_size);

// Which two memberships of a session a channel connects.
struct ChannelRoute {
  uint64_t source_member = 0;
  uint64_t destination_member = 0;
  // Of the session as the sender knew it. A receiver refuses a stranger once it knows as much.
  uint64_t session_version = 0;
  // Not 0 if it carries calls, which must never wait behind unreceived messages.
  uint64_t for_calls = 0;
};

}  // namespace tensorferry
