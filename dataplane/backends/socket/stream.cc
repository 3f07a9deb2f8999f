#include "dataplane/backends/socket/stream.h"

#include <sys/epoll.h>

namespace tensorferry {

void Stream::OnReady(uint32_t events) {
  if (on_end_ == nullptr) return;
  // What a reset socket still holds is left unread: it may be pages that the sender has taken back.
  if ((events & (EPOLLERR | EPOLLHUP)) != 0) return End(socket_->Failure());
  const absl::StatusOr<bool> needs_room = TakeTurn((events & EPOLLIN) != 0);
  const absl::Status status =
      needs_room.ok()
          ? loop_.Watch(*this, socket_->fd(), *needs_room ? EPOLLIN | EPOLLOUT : EPOLLIN)
          : needs_room.status();
  if (!status.ok()) End(status);
}

void Stream::End(const absl::Status& status) {
  const auto on_end = std::exchange(on_end_, nullptr);
  if (on_end == nullptr) return;
  loop_.Forget(*this);
  socket_->Abort();
  OnEnd();
  on_end(std::static_pointer_cast<Stream>(shared_from_this()), status);
}

}  // namespace tensorferry
