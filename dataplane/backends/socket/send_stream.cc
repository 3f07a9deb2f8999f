#include "dataplane/backends/socket/send_stream.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <bit>
#include <cerrno>

#include "base/status.h"

namespace tensorferry {
namespace {

// It stays in the cache between our copy and the kernel's.
constexpr size_t kCopyStep = 128 << 10;
// Lending a part of a page costs as much as lending all of it.
constexpr size_t kShortestLentRun = 4096;
// A flow can die alone, as when one of a network's equal paths fails.
constexpr int kStreamTimeoutMs = 10'000;

}  // namespace

SendStream::SendStream(Setup setup, std::shared_ptr<SendQueue> queue, size_t route, size_t slot,
                       std::shared_ptr<Splicer> splicer, std::function<void()> on_demand_changed)
    : Stream(std::move(setup)),
      queue_(std::move(queue)),
      splicer_(std::move(splicer)),
      taker_(queue_->AddTaker(route, slot, /*can_lend=*/splicer_ != nullptr)),
      on_demand_changed_(std::move(on_demand_changed)) {
  socket_->SetOption(IPPROTO_TCP, TCP_USER_TIMEOUT, kStreamTimeoutMs);
}

void SendStream::OnEnd() {
  batch_ = {};
  queue_->Retire(taker_);
}

absl::StatusOr<bool> SendStream::TakeTurn(bool readable) {
  if (readable) FERRY_RETURN_IF_ERROR(ReadAcknowledgements());
  for (size_t moved = 0;;) {
    FERRY_ASSIGN_OR_RETURN(const bool flushed, socket_->Flush());
    if (!flushed) return true;
    if (batch_.size == 0) {
      FERRY_ASSIGN_OR_RETURN(const bool began, BeginBatch());
      if (!began) return false;
    }
    if (moved >= turn_size()) return true;
    FERRY_ASSIGN_OR_RETURN(const size_t size, Write());
    if (size == 0) return true;
    moved += size;
  }
}

absl::Status SendStream::ReadAcknowledgements() {
  std::array<std::byte, 32 * sizeof(uint64_t)> bytes;
  std::optional<uint64_t> count;
  for (bool any = false;; any = true) {
    FERRY_ASSIGN_OR_RETURN(const size_t size, socket_->Read(bytes, /*only_buffered=*/any));
    if (size == 0) break;
    for (const std::byte byte : std::span(bytes).first(size)) {
      std::as_writable_bytes(std::span(&acknowledgement_, 1))[acknowledgement_size_++] = byte;
      if ((acknowledgement_size_ %= sizeof(uint64_t)) == 0) count = acknowledgement_;
    }
  }
  if (!count) return absl::OkStatus();
  std::optional<SendQueue::Acknowledged> result = queue_->Acknowledge(taker_, *count);
  if (!result) return absl::DataLossError("it acknowledged bytes that were not sent");
  if (result->demand_changed) on_demand_changed_();
  for (std::shared_ptr<SendingPiece>& piece : result->whole_pieces) {
    if (piece->pull->gate.closed()) continue;
    under_lock_->Post([piece = std::move(piece)] {
      if (const auto report = piece->pull->report) report(piece->offset);
    });
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> SendStream::BeginBatch() {
  uint64_t limit = 0;
  batch_ = queue_->Take(taker_, limit);
  if (batch_.size == 0) return false;
  // The kernel would otherwise queue megabytes here that another route could have sent by then.
  if (limit = 2 * std::bit_floor(limit); std::exchange(unsent_limit_, limit) != limit)
    socket_->SetOption(IPPROTO_TCP, TCP_NOTSENT_LOWAT, static_cast<int>(limit));
  BatchHeader header{};
  std::ranges::transform(batch_.segments, header.begin(), [](const Segment& segment) {
    const SendingPull& pull = *segment.piece->pull;
    return SegmentHeader{pull.id, segment.offset, static_cast<uint32_t>(segment.size),
                         pull.lent_pages};
  });
  FERRY_RETURN_IF_ERROR(socket_->Queue(BytesOfValue(header)));
  return true;
}

absl::StatusOr<size_t> SendStream::Write() {
  std::array<MemoryGate::Pass, kMaxSegmentsInBatch> passes;
  auto& segments = batch_.segments;
  for (size_t i = 0; i < segments.size(); ++i) {
    const std::shared_ptr<SendingPull>& pull = segments[i].piece->pull;
    // The header has promised these bytes. Other streams take over the rest.
    if (passes[i] = pull->gate.Enter(); passes[i] == nullptr) return absl::CancelledError("");
    absl::Status memory =
        segments[i].piece->source->CheckMemory(segments[i].source_offset(), segments[i].size);
    if (memory.ok()) continue;
    passes = {};
    pull->gate.Close();
    under_lock_->Post([pull, memory] {
      if (const auto report = pull->report) report(memory);
    });
    return absl::CancelledError("");
  }
  FERRY_ASSIGN_OR_RETURN(const size_t size, socket_->encrypted() ? WriteCopy() : WriteInPlace());
  batch_.size -= size;
  size_t finished = 0;
  for (size_t left = size; left > 0;) {
    Segment& segment = segments[finished];
    const uint64_t part = std::min<uint64_t>(left, segment.size);
    segment.piece->pull->written += part;
    segment.offset += part;
    left -= part;
    if ((segment.size -= part) == 0) ++finished;
  }
  passes = {};  // Before the segments, which keep the gates alive.
  segments.erase(segments.begin(), segments.begin() + finished);
  return size;
}

absl::StatusOr<size_t> SendStream::WriteInPlace() {
  runs_.Clear();
  for (const Segment& segment : batch_.segments) {
    const uint64_t size = std::min<uint64_t>(segment.size, turn_size() - runs_.size());
    if (!runs_.Add(*segment.piece->source, segment.source_offset(), size) || size < segment.size)
      break;
  }
  if (runs_.too_short()) return WriteCopy();
  FERRY_ASSIGN_OR_RETURN(const bool header_left, socket_->Flush(/*more=*/true));
  if (!header_left) return 0;
  const bool lends = batch_.lends_pages && runs_.mean_run() >= kShortestLentRun;
  ssize_t sent = lends ? splicer_->Send(socket_->fd(), runs_.runs()) : -1;
  if (!lends || (sent < 0 && errno == EFAULT)) {
    const msghdr message = runs_.AsMessage();
    sent = sendmsg(socket_->fd(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  }
  if (sent >= 0) return sent;
  // Such memory may be one that the program maps in when it is first touched.
  if (errno == EFAULT) return WriteCopy();
  FERRY_RETURN_IF_ERROR(SocketError());
  return 0;
}

absl::StatusOr<size_t> SendStream::WriteCopy() {
  const Segment& segment = batch_.segments.front();
  const Payload& source = *segment.piece->source;
  const size_t size = std::min<uint64_t>(segment.size, kCopyStep);
  Bytes bytes = source.RunAt(segment.source_offset());
  if (bytes.size() < size) {
    scratch_.clear();
    source.Pack(segment.source_offset(), scratch_.Extend(size));
    bytes = scratch_.bytes();
  }
  FERRY_RETURN_IF_ERROR(socket_->Queue(bytes.first(size)));
  return size;
}

}  // namespace tensorferry
