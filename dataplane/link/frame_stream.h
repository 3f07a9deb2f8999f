#pragma once

#include <algorithm>
#include <cstdint>

#include "dataplane/wire/byte_buffer.h"
#include "dataplane/wire/frame.h"

namespace tensorferry {

// A link's frames in both directions, as two streams of bytes that are cut into packets. If
// `resumable`, the streams go on over a new connection, with nothing lost or repeated. The Link
// owns it.
class FrameStream {
 public:
  // Before the first packet.
  void set_resumable(bool resumable) { resumable_ = resumable; }
  bool resumable() const { return resumable_; }

  FrameWriter Append(FrameType type, uint32_t channel) { return {filling_, type, channel}; }
  // The size of the frames that will share the next packets.
  size_t gathered() const { return filling_.size(); }
  // Whether the next packet starts with those frames.
  bool between_batches() const { return sent_ == sending_.size(); }
  // Empty if there is nothing to send. The bytes stay valid until the next call.
  Bytes NextPacket(size_t most) {
    if (between_batches() && !filling_.empty()) BeginBatch();
    const Bytes packet = sending_.bytes().subspan(sent_, std::min(sending_.size() - sent_, most));
    sent_ += packet.size();
    return packet;
  }
  // Where the frames so far end, and whether those before such a position have left.
  uint64_t position() const { return batched_ + filling_.size(); }
  bool HasSent(uint64_t position) const { return position + sending_.size() - sent_ <= batched_; }

  // As FrameSplitter::Feed.
  template <typename Handler>
  bool Feed(Bytes packet, Handler handle) {
    if ((awaits_start_ || repeated_ > 0) && !SkipRepeated(packet)) return false;
    received_ += packet.size();
    return splitter_.Feed(packet, handle);
  }
  // For a kSeen frame. False if the position is impossible.
  bool OnSeen(uint64_t position);

  // The next packet that comes is a new connection's first.
  void ResumeReceiving() { awaits_start_ = true; }
  // The next packet that leaves is. The old connection must have let go of its last.
  void ResumeSending();
  // The connection must have let go of the last packet.
  void ReleaseMemory();

 private:
  void BeginBatch();
  bool SkipRepeated(Bytes& packet);
  Bytes unseen() const { return kept_.bytes().subspan(seen_of_kept_); }
  void CompactKept();

  bool resumable_ = false;

  ByteBuffer filling_;  // Takes new frames while the connection sends the other.
  ByteBuffer sending_;
  size_t sent_ = 0;       // Of sending_.
  uint64_t batched_ = 0;  // The position at which filling_ starts.
  ByteBuffer kept_;       // The bytes just before that.
  size_t seen_of_kept_ = 0;

  FrameSplitter splitter_;
  uint64_t received_ = 0;
  uint64_t reported_ = 0;  // In the last kSeen.
  bool awaits_start_ = false;
  uint64_t repeated_ = 0;  // How many of the next bytes came over an earlier connection.
};

}  // namespace tensorferry
