#include "dataplane/backends/socket/receive_stream.h"

#include <cerrno>

#include "base/status.h"

namespace tensorferry {
namespace {

constexpr size_t kScratchSize = 128 << 10;
constexpr uint64_t kMaxWakeUpSize = 512 << 10;
// OpenSSL may hold a part of a record, which the socket no longer counts.
constexpr uint64_t kWakeUpSlack = 32 << 10;

absl::Status MalformedBatch() { return absl::DataLossError("it sent bytes that fit no message"); }

template <typename Call>
void TellListener(EventLoop& under_lock, const std::shared_ptr<ReceivingPull>& pull, Call call) {
  under_lock.Post([pull, call = std::move(call)]() mutable {
    if (pull->listener != nullptr) call(*pull->listener);
  });
}

}  // namespace

void ReceiveStream::OnEnd() {
  pull_.reset();
  staging_.reset();
}

absl::StatusOr<bool> ReceiveStream::TakeTurn(bool readable) {
  turn_is_over_ = !readable;
  for (size_t moved = 0;;) {
    FERRY_ASSIGN_OR_RETURN(const size_t size,
                           header_size_ < sizeof(header_) ? ReadHeader() : ReadSegment());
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
  if ((header_size_ += size) < sizeof(header_)) return size;
  next_segment_ = 0;
  FERRY_RETURN_IF_ERROR(BeginSegment());
  return size;
}

absl::Status ReceiveStream::BeginSegment() {
  const SegmentHeader& next = segment();
  if (next.size == 0 || next.size > kMaxSegmentSize) return MalformedBatch();
  segment_begin_ = next.offset;
  pull_ = table_->Find(next.pull);
  if (pull_ == nullptr) return absl::OkStatus();
  if (next.offset > pull_->size || next.size > pull_->size - next.offset) return MalformedBatch();
  if (next.needs_confirmation != 0) pull_->needs_confirmation = true;
  return absl::OkStatus();
}

absl::StatusOr<size_t> ReceiveStream::ReadSegment() {
  if (turn_is_over_ && !socket_->encrypted()) return 0;
  size_t size = 0;
  if (MemoryGate::Pass pass = pull_ != nullptr ? pull_->gate.Enter() : nullptr; pass == nullptr) {
    FERRY_ASSIGN_OR_RETURN(const Bytes dropped, ReadToScratch(segment().size));
    size = dropped.size();
    OnEnd();
  } else if (absl::Status memory = pull_->destination.CheckMemory(segment().offset, segment().size);
             !memory.ok()) {
    pass.reset();
    pull_->gate.Close();
    TellListener(*under_lock_, pull_, [memory](auto& listener) REQUIRES_ENGINE {
      listener.OnDestinationFailed(memory);
    });
    return ReadSegment();
  } else {
    pull_->started = true;
    FERRY_ASSIGN_OR_RETURN(size, pull_->destination.GpuAt(segment().offset) == nullptr
                                     ? ReadToHost()
                                     : ReadToStaging());
  }
  segment().offset += size;
  if ((segment().size -= size) == 0) FERRY_RETURN_IF_ERROR(EndSegment());
  return size;
}

absl::StatusOr<size_t> ReceiveStream::ReadToHost() {
  const Payload& destination = pull_->destination;
  const uint64_t offset = segment().offset;
  const uint64_t most =
      destination.StretchAt(offset, std::min<uint64_t>(segment().size, turn_size()));
  if (socket_->encrypted()) {
    const MutableBytes run = destination.RunAt(offset);
    if (run.size() >= RunList::kShortestRun)
      return socket_->Read(run.first(std::min<uint64_t>(run.size(), most)), turn_is_over_);
  } else {
    runs_.Clear();
    runs_.Add(destination, offset, most);
    if (!runs_.too_short()) {
      msghdr message = runs_.AsMessage();
      const ssize_t size = recvmsg(socket_->fd(), &message, MSG_DONTWAIT);
      // After a short read there is no more, and asking again would cost a system call.
      turn_is_over_ |= size >= 0 && static_cast<size_t>(size) < runs_.size();
      if (size > 0) return size;
      // Such memory may be one that the program maps in when it is first touched.
      if (size == 0 || errno != EFAULT) {
        FERRY_RETURN_IF_ERROR(size == 0 ? ConnectionClosed() : SocketError());
        return 0;
      }
    }
  }
  FERRY_ASSIGN_OR_RETURN(const Bytes bytes, ReadToScratch(most));
  destination.Unpack(offset, bytes);
  turn_is_over_ |= !socket_->encrypted();  // That may have taken long, so look for a reset first.
  return bytes.size();
}

absl::StatusOr<size_t> ReceiveStream::ReadToStaging() {
  if (!staging_) staging_ = StagedBytes::For(pull_->destination, segment().offset, segment().size);
  const MutableBytes room = staging_->buffer.bytes.subspan(segment().offset - staging_->offset);
  FERRY_ASSIGN_OR_RETURN(const size_t size, socket_->Read(room, turn_is_over_));
  if (size < room.size()) return size;
  batch_was_staged_ = true;
  TellListener(*under_lock_, pull_,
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

absl::Status ReceiveStream::EndSegment() {
  if (pull_ != nullptr && pull_->NoteWritten(segment_begin_, segment().offset)) {
    // A failed stream may still be writing a second copy, from pages that are about to be reused.
    pull_->gate.Close();
    TellListener(*under_lock_, pull_,
                 [unconfirmed = pull_->needs_confirmation.load()](auto& listener)
                     REQUIRES_ENGINE { listener.OnWhole(unconfirmed); });
  }
  pull_.reset();
  if (++next_segment_ < header_.size() && segment().size > 0) return BeginSegment();
  header_size_ = 0;
  if (may_acknowledge_ == batches_++ && !batch_was_staged_) {
    may_acknowledge_ = batches_;
  } else {
    AcknowledgeAfterEngine();
  }
  return absl::OkStatus();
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
