#include "dataplane/link/frame_stream.h"

#include <cstring>

namespace tensorferry {
namespace {

// A kSeen never has a packet of its own. Any long run of frames draws an answer that carries it.
constexpr uint64_t kReportSeenAfter = 4 << 10;

}  // namespace

void FrameStream::BeginBatch() {
  if (resumable_) {
    if (received_ - reported_ >= kReportSeenAfter)
      Append(FrameType::kSeen, 0).Put(reported_ = received_);
    kept_.Append(filling_.bytes());
  }
  batched_ += filling_.size();
  std::swap(filling_, sending_);
  filling_.clear();
  sent_ = 0;
}

bool FrameStream::OnSeen(uint64_t position) {
  if (position > batched_ || batched_ - position > unseen().size()) return false;
  seen_of_kept_ = kept_.size() - (batched_ - position);
  if (seen_of_kept_ >= unseen().size()) CompactKept();
  return true;
}

void FrameStream::CompactKept() {
  const Bytes rest = unseen();
  kept_.clear();
  if (!rest.empty()) std::memmove(kept_.Extend(rest.size()).data(), rest.data(), rest.size());
  seen_of_kept_ = 0;
}

// A new connection's stream starts with its position, so neither end waits for the other.
void FrameStream::ResumeSending() {
  const uint64_t start = batched_ - unseen().size();
  sending_.clear();
  sending_.Append(std::as_bytes(std::span(&start, 1)));
  sending_.Append(unseen());
  sent_ = 0;
}

bool FrameStream::SkipRepeated(Bytes& packet) {
  if (std::exchange(awaits_start_, false)) {
    FrameReader first(packet);
    const auto start = first.Get<uint64_t>();
    if (!first.ok() || start > received_) return false;
    repeated_ = received_ - start;
    packet = first.rest();
  }
  const size_t skipped = std::min<uint64_t>(repeated_, packet.size());
  repeated_ -= skipped;
  packet = packet.subspan(skipped);
  return true;
}

void FrameStream::ReleaseMemory() {
  if (!filling_.empty() || !between_batches()) return;
  filling_ = {};
  sending_ = {};
  sent_ = 0;
  if (kept_.capacity() > 2 * unseen().size()) {
    ByteBuffer smaller;
    smaller.Append(unseen());
    kept_ = std::move(smaller);
    seen_of_kept_ = 0;
  }
  splitter_.ReleaseMemory();
}

}  // namespace tensorferry
