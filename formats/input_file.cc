#include "formats/input_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "base/status.h"

namespace tensorferry {

absl::StatusOr<InputFile> InputFile::Open(const std::string& path) {
  InputFile file;
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  file.fd_ = FileDescriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file.fd_.valid() || fstat(file.fd_.get(), &file.opened_) != 0)
    return ErrnoError("cannot open it");
  if (S_ISDIR(file.opened_.st_mode)) return Invalid("it is a folder, not a file");
  if (!S_ISREG(file.opened_.st_mode)) return Invalid("it is not a regular file");
  FERRY_RETURN_IF_ERROR(file.ReadHeader());
  return file;
}

absl::Status InputFile::ReadHeader() {
  header_.resize(std::min<uint64_t>(kFilePreambleSize, size()));
  FERRY_RETURN_IF_ERROR(Read(0, std::as_writable_bytes(std::span(header_))));
  FERRY_ASSIGN_OR_RETURN(const uint64_t header_size, HeaderSize(header_, size()));
  header_.resize(header_size);
  FERRY_RETURN_IF_ERROR(Read(0, std::as_writable_bytes(std::span(header_))));
  FERRY_ASSIGN_OR_RETURN(contents_, ParseHeader(header_, size()));
  return absl::OkStatus();
}

absl::Status InputFile::Read(uint64_t offset, MutableBytes to) const {
  while (!to.empty()) {
    const ssize_t count = pread(fd_.get(), to.data(), to.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return ErrnoError("cannot read the file");
    if (count == 0) break;
    to = to.subspan(count);
    offset += count;
  }
  struct stat now {};
  if (fstat(fd_.get(), &now) != 0) return ErrnoError("cannot read the file");
  if (!to.empty() || now.st_size != opened_.st_size ||
      now.st_mtim.tv_sec != opened_.st_mtim.tv_sec ||
      now.st_mtim.tv_nsec != opened_.st_mtim.tv_nsec) {
    return absl::AbortedError("the file changed while it was being read");
  }
  return absl::OkStatus();
}

}  // namespace tensorferry
