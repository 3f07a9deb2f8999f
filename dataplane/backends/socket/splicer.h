#pragma once

#include <sys/uio.h>

#include <memory>
#include <span>
#include <string>

#include "base/system.h"

namespace tensorferry {

// Sends memory without copying it, by lending its pages to a socket through a pipe. The kernel
// reads them until the receiver has, so they must not change before. The streams of one loop share
// it.
class Splicer {
 public:
  // Null if the process has no descriptors to spare, or its user no pipe buffers.
  static std::shared_ptr<Splicer> Create();

  // False for an interface that cannot gather pages, where the kernel copies them at a higher cost.
  static bool HelpsOn(const std::string& interface, int any_socket);

  // As sendmsg on a socket that does not block. No page stays in the pipe. It fails with EFAULT if
  // these pages cannot be lent, so that copying them may still work.
  ssize_t Send(int socket, std::span<const iovec> runs);

 private:
  FileDescriptor read_end_;
  FileDescriptor write_end_;
  FileDescriptor null_;
};

}  // namespace tensorferry
