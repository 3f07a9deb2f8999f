// The wire format of a link: a stream of frames, cut into packets wherever the connection needs.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <type_traits>

#include "absl/status/status.h"

#include "dataplane/wire/byte_buffer.h"
#include "dataplane/wire/splitter.h"
#include "tensor/strided.h"

namespace tensorferry {

static_assert(std::endian::native == std::endian::little);

// Peers with another version are refused.
inline constexpr uint32_t kProtocolVersion = 9;

// A channel numbers its messages from 0; `sequence` is that number.
enum class FrameType : uint8_t {
  // About the link.
  kPing,
  kPong,
  kGoodbye,
  kGrantDone,  // number: that grant's memory is no longer read. See FirstGrantOf.
  kPause,      // flag: whether to hold back chunks for GPU memory, because the GPU is behind
  kUnmap,      // number or 0 for no answer, a count, ids: unmap those GPU allocations
  kUnmapped,   // number: that kUnmap is done
  kFreed,      // ids: unmap those blocks of host memory
  kSeen,       // position: the frames up to there need not be kept for sending again
  // From a channel's sender.
  kOpen,      // ChannelRoute
  kMessage,   // Form, Envelope, and if eager the payload, or if pulled the PullOptions
  kWithdraw,  // sequence, status: an announced message will not come
  kConfirm,   // sequence, attempt: the memory was held until all of it had been read
  kDiffers,   // sequence, attempt, place: those TiedRanges of the pull differ, so it is void
  kBlocked,   // flag: whether messages wait for credit
  kClose,     // status
  // From a channel's receiver.
  kAck,       // messages held so far, credit returned so far
  kPull,      // sequence, attempt, PullOptions, a count, TiedRanges: send all the chunks
  kUnpull,    // sequence: stop, and wait for another pull
  kReceived,  // sequence: all of its bytes are in the destination
  kReject,    // sequence, status
  kWant,      // flag, Key: whether a receive waits for that key
  kRefuse,    // status: the channel is over
};

// How a message's bytes travel.
enum class Form : uint8_t {
  kEager,      // In its frame.
  kAnnounced,  // In chunks or by the BulkCarrier, once pulled.
  kWanted,     // Announced without credit, because a receive waits for its key.
  kPulled,     // Announced, and already on its way under the first pull, which came with a request.
};

// What a receiver says of its destination.
struct PullOptions {
  friend bool operator==(const PullOptions&, const PullOptions&) = default;

  uint8_t readers = 0;  // A bit for each ReadMechanism whose grants it takes.
  bool to_gpu = false;
  bool stages = false;        // It stages all GPU memory on this link.
  bool maps_virtual = false;  // Its CUDA IPC reader can map virtual memory.
  bool gathers = false;       // That reader has its kernels, and so takes scattered grants.
  bool takes_bulk = false;    // Its BulkCarrier expects the bytes.
  uint16_t generation = 0;    // Of the link's connection. The pull is void on any other.
};

// A link numbers its grants in order, from here on each of its connections.
constexpr uint64_t FirstGrantOf(uint16_t generation) { return uint64_t{generation} << 48; }

struct FrameHeader {
  uint32_t body_size;
  uint32_t channel;
  FrameType type;
} __attribute__((packed));

inline constexpr uint32_t kMaxFrameBody = 64 << 20;

// Appends one frame, which is complete when the writer goes out of scope.
class FrameWriter {
 public:
  FrameWriter(ByteBuffer& out, FrameType type, uint32_t channel) : out_(out), start_(out.size()) {
    Put(FrameHeader{0, channel, type});
  }
  ~FrameWriter() {
    const auto body_size = static_cast<uint32_t>(size() - sizeof(FrameHeader));
    std::memcpy(&out_.bytes()[start_], &body_size, sizeof(body_size));
  }
  FrameWriter(const FrameWriter&) = delete;
  FrameWriter& operator=(const FrameWriter&) = delete;

  template <typename T>
  FrameWriter& Put(const T& value) {
    static_assert(std::has_unique_object_representations_v<T>);
    std::memcpy(Extend(sizeof(T)).data(), &value, sizeof(T));
    return *this;
  }
  FrameWriter& PutText(std::string_view text) {
    Put(static_cast<uint32_t>(text.size()));
    if (!text.empty()) out_.Append(std::as_bytes(std::span(text)));
    return *this;
  }
  FrameWriter& PutStatus(const absl::Status& status);
  MutableBytes Extend(size_t count) { return out_.Extend(count); }

  size_t size() const { return out_.size() - start_; }

 private:
  ByteBuffer& out_;
  size_t start_;
};

// Reads a frame's body. Past its end it yields zeros and stops being ok().
class FrameReader {
 public:
  explicit FrameReader(Bytes body) : rest_(body), size_(body.size()) {}

  template <typename T>
  T Get() {
    static_assert(!std::is_same_v<T, bool>, "not every byte is a bool: use GetFlag");
    T value{};
    if (const Bytes bytes = Take(sizeof(T)); ok_) std::memcpy(&value, bytes.data(), sizeof(T));
    return value;
  }
  bool GetFlag() { return Get<uint8_t>() != 0; }
  std::string_view GetText() {
    const Bytes text = Take(Get<uint32_t>());
    return {reinterpret_cast<const char*>(text.data()), text.size()};
  }
  absl::Status GetStatus();
  PullOptions GetPullOptions() {
    return {Get<uint8_t>(), GetFlag(), GetFlag(), GetFlag(), GetFlag(), GetFlag(), Get<uint16_t>()};
  }
  Bytes Take(uint64_t count) {
    ok_ = ok_ && count <= rest_.size();
    if (!ok_) return {};
    return std::exchange(rest_, rest_.subspan(count)).first(count);
  }

  Bytes rest() const { return rest_; }
  bool ok() const { return ok_; }
  size_t frame_size() const { return sizeof(FrameHeader) + size_; }

 private:
  Bytes rest_;
  size_t size_;
  bool ok_ = true;
};

using FrameSplitter = Splitter<FrameHeader, kMaxFrameBody>;

}  // namespace tensorferry
