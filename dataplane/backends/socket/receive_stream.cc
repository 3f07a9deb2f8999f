#include "dataplane/backends/socket/receive_stream.h"

#include <cerrno>

#include "base/status.h"

namespace tensorferry {
namespace {

constexpr size_t kScratchSize = 128 << 10;
constexpr int kFirstWindow = 8 << 20;
constexpr uint64_t kMaxWakeUpSize = 512 << 10;
// OpenSSL may hold a part of a record, which the socket no longer counts.
constexpr uint64_t kWakeUpSlack = 32 << 10;

absl::Status MalformedBatch() { return absl::DataLossError("it sent bytes that fit no message"); }

template <typename Call>
void TellListener(EventLoop& under_lock, const std::shared_ptr<ReceivingPull>& pull, Call call) {
  under_lock.Post([pull, call = std::move(call)]() REQUIRES_ENGINE {
    if (pull->listener != nullptr) call(*pull->listener);
  });
}

}  // namespace

ReceiveStream::ReceiveStream(Setup setup, std::shared_ptr<ReceiveTable> table, bool sleeps)
    : Stream(std::move(setup)), table_(std::move(table)), sleeps_(sleeps) {
  // This widens the window at once. SO_RCVBUF has a far lower limit, and ends the kernel's tuning.
  socket_->SetOption(SOL_SOCKET, SO_RCVLOWAT, kFirstWindow);
  socket_->SetOption(SOL_SOCKET, SO_RCVLOWAT, 1);
}

void ReceiveStream::OnEnd() {
  pulls_ = {};
  staging_.reset();
}

absl::StatusOr<bool> ReceiveStream::TakeTurn(bool readable) {
  turn_is_over_ = !readable;
  for (size_t moved = 0;;) {
    FERRY_ASSIGN_OR_RETURN(const size_t size,
                           header_size_ < sizeof(header_) ? ReadHeader() : ReadSegments());
    if (size == 0) break;
    turn_is_over_ |= (moved += size) >= turn_size();
  }
  if (sleeps_) SetWakeUpSize();
  FERRY_ASSIGN_OR_RETURN(const bool flushed, socket_->Flush());
  if (flushed && std::exchange(acknowledged_, may_acknowledge_) != may_acknowledge_)
    FERRY_RETURN_IF_ERROR(socket_->Send(BytesOfValue(acknowledged_), {}));
  return socket_->has_unsent();
}

// The sender writes a whole batch without waiting for us, so that much is sure to come.
void ReceiveStream::SetWakeUpSize() {
  const uint64_t left = header_size_ < sizeof(header_) ? 0 : segment().size;
  const uint64_t slack = socket_->encrypted() ? kWakeUpSlack : 0;
  const int size = left > slack ? static_cast<int>(std::min(left - slack, kMaxWakeUpSize)) : 1;
  if (std::exchange(wake_up_size_, size) != size) socket_->SetOption(SOL_SOCKET, SO_RCVLOWAT, size);
}

absl::StatusOr<size_t> ReceiveStream::ReadHeader() {
  FERRY_ASSIGN_OR_RETURN(
      const size_t size,
      socket_->Read(std::as_writable_bytes(std::span(header_)).subspan(header_size_),
                    turn_is_over_));
  if ((header_size_ += size) == sizeof(header_)) FERRY_RETURN_IF_ERROR(BeginBatch());
  return size;
}

absl::Status ReceiveStream::BeginBatch() {
  for (segments_ = 0; segments_ < header_.size() && header_[segments_].size > 0; ++segments_) {
    const SegmentHeader& each = header_[segments_];
    const auto& its_pull = pulls_[segments_] = table_->Find(each.pull);
    if (each.size > kMaxSegmentSize) return MalformedBatch();
    if (its_pull == nullptr) continue;
    if (each.offset > its_pull->size || each.size > its_pull->size - each.offset)
      return MalformedBatch();
    if (each.needs_confirmation != 0) its_pull->needs_confirmation = true;
  }
  next_segment_ = 0;
  segment_begin_ = segment().offset;
  return segments_ > 0 ? absl::OkStatus() : MalformedBatch();
}

absl::StatusOr<size_t> ReceiveStream::ReadSegments() {
  if (turn_is_over_ && !socket_->encrypted()) return 0;
  size_t size = 0;
  if (MemoryGate::Pass pass = pull() != nullptr ? pull()->gate.Enter() : nullptr; pass == nullptr) {
    FERRY_ASSIGN_OR_RETURN(const Bytes dropped, ReadToScratch(segment().size));
    size = dropped.size();
    pull().reset();
    staging_.reset();
  } else if (absl::Status memory =
                 pull()->destination.CheckMemory(segment().offset, segment().size);
             !memory.ok()) {
    pass.reset();
    pull()->gate.Close();
    TellListener(*under_lock_, pull(), [memory](auto& listener) REQUIRES_ENGINE {
      listener.OnDestinationFailed(memory);
    });
    return ReadSegments();
  } else {
    pull()->started = true;
    FERRY_ASSIGN_OR_RETURN(size, pull()->destination.GpuAt(segment().offset) == nullptr
                                     ? ReadToHost()
                                     : ReadToStaging());
  }
  for (size_t left = size; left > 0;) {
    const auto part = static_cast<uint32_t>(std::min<size_t>(left, segment().size));
    left -= part;
    segment().offset += part;
    if ((segment().size -= part) == 0) EndSegment();
  }
  return size;
}

absl::StatusOr<size_t> ReceiveStream::ReadToHost() {
  const Payload& destination = pull()->destination;
  const uint64_t offset = segment().offset;
  const uint64_t most = destination.StretchAt(offset, segment().size);
  if (!socket_->encrypted()) {
    if (auto size = ReadInPlace()) return *std::move(size);
  } else if (const MutableBytes run = destination.RunAt(offset);
             run.size() >= RunList::kShortestRun) {
    return socket_->Read(run.first(std::min<uint64_t>(run.size(), most)), turn_is_over_);
  }
  FERRY_ASSIGN_OR_RETURN(const Bytes bytes, ReadToScratch(most));
  destination.Unpack(offset, bytes);
  turn_is_over_ |= !socket_->encrypted();  // That may have taken long, so look for a reset first.
  return bytes.size();
}

std::optional<absl::StatusOr<size_t>> ReceiveStream::ReadInPlace() {
  std::array<MemoryGate::Pass, kMaxSegmentsInBatch> passes;
  runs_.Clear();
  for (size_t i = next_segment_; i < segments_ && pulls_[i] != nullptr; ++i) {
    const SegmentHeader& each = header_[i];
    const Payload& destination = pulls_[i]->destination;
    if (i > next_segment_ && ((passes[i] = pulls_[i]->gate.Enter()) == nullptr ||
                              destination.GpuAt(each.offset) != nullptr ||
                              !destination.CheckMemory(each.offset, each.size).ok())) {
      break;
    }
    pulls_[i]->started = true;
    const uint64_t size = destination.StretchAt(
        each.offset, std::min<uint64_t>(each.size, turn_size() - runs_.size()));
    if (!runs_.Add(destination, each.offset, size) || size < each.size) break;
  }
  if (runs_.too_short()) return std::nullopt;
  msghdr message = runs_.AsMessage();
  const ssize_t size = recvmsg(socket_->fd(), &message, MSG_DONTWAIT);
  // Such memory may be one that the program maps in when it is first touched.
  if (size < 0 && errno == EFAULT) return std::nullopt;
  if (size <= 0) FERRY_RETURN_IF_ERROR(size == 0 ? ConnectionClosed() : SocketError());
  // After a short read there is no more, and asking again would cost a system call.
  turn_is_over_ |= size < static_cast<ssize_t>(runs_.size());
  return std::max<ssize_t>(size, 0);
}

absl::StatusOr<size_t> ReceiveStream::ReadToStaging() {
  if (!staging_) staging_ = StagedBytes::For(pull()->destination, segment().offset, segment().size);
  const MutableBytes room = staging_->buffer.bytes.subspan(segment().offset - staging_->offset);
  FERRY_ASSIGN_OR_RETURN(const size_t size, socket_->Read(room, turn_is_over_));
  if (size < room.size()) return size;
  batch_was_staged_ = true;
  TellListener(*under_lock_, pull(),
               [full = *std::exchange(staging_, std::nullopt)](auto& listener)
                   REQUIRES_ENGINE { listener.OnStaged(full); });
  return size;
}

absl::StatusOr<Bytes> ReceiveStream::ReadToScratch(uint64_t most) {
  if (scratch_.empty()) scratch_.Extend(kScratchSize);
  FERRY_ASSIGN_OR_RETURN(
      const size_t size,
      socket_->Read(scratch_.bytes().first(std::min<uint64_t>(most, kScratchSize)), turn_is_over_));
  return scratch_.bytes().first(size);
}

void ReceiveStream::EndSegment() {
  if (pull() != nullptr && pull()->NoteWritten(segment_begin_, segment().offset)) {
    // A failed stream may still be writing a second copy, from pages that are about to be reused.
    pull()->gate.Close();
    TellListener(*under_lock_, pull(),
                 [unconfirmed = pull()->needs_confirmation.load()](auto& listener)
                     REQUIRES_ENGINE { listener.OnWhole(unconfirmed); });
  }
  pull().reset();
  if (++next_segment_ < segments_) {
    segment_begin_ = segment().offset;
    return;
  }
  header_size_ = 0;
  if (may_acknowledge_ == batches_++ && !batch_was_staged_) {
    may_acknowledge_ = batches_;
  } else {
    AcknowledgeAfterEngine();
  }
}

// The sender's limit on staged bytes then also bounds those that wait for the engine.
void ReceiveStream::AcknowledgeAfterEngine() {
  batch_was_staged_ = false;
  under_lock_->Post([weak = weak_from_this(), &loop = loop_, count = batches_] {
    loop.Post([weak, count] {
      const auto self = std::static_pointer_cast<ReceiveStream>(weak.lock());
      if (self == nullptr) return;
      self->may_acknowledge_ = count;
      self->OnReady(0);
    });
  });
}

}  // namespace tensorferry
