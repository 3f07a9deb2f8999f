#include "formats/output_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <climits>

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {

namespace fs = std::filesystem;

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const std::string& path, Link link) {
  if (path.empty()) return Invalid("the file's name is empty");
  std::error_code error;
  const fs::path given = fs::absolute(path, error);
  const fs::path target = link == Link::kFollow
                              ? fs::weakly_canonical(given, error)
                              : fs::weakly_canonical(given.parent_path(), error) / given.filename();
  if (error) return absl::ErrnoToStatus(error.value(), "cannot use that name");
  struct stat existing {};
  const bool exists = stat(target.c_str(), &existing) == 0;
  if (!target.has_filename() || S_ISDIR(existing.st_mode)) {
    return Invalid("it is a folder; name the file to write");
  }
  if (exists && !S_ISREG(existing.st_mode)) return Invalid("it is not a regular file");
  if (target.filename().native().size() > NAME_MAX) return Invalid("the file's name is too long");
  fs::create_directories(target.parent_path(), error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot make its folder");

  auto file = std::make_unique<OutputFile>(target);
  file->fd_ =
      FileDescriptor(open(target.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666));
  if (!file->fd_.valid()) {
    file->fd_ = FileDescriptor(
        open(file->temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666));
    if (!file->fd_.valid()) return ErrnoError("cannot create a file in its folder");
    file->has_name_ = true;
  }
  if (exists) fchmod(file->fd_.get(), existing.st_mode & 0777);
  return file;
}

OutputFile::OutputFile(fs::path path)
    : path_(std::move(path)),
      temporary_(path_.parent_path() /
                 absl::StrCat(".tensorferry-", absl::Hex(RandomId()), ".partial")) {}

OutputFile::~OutputFile() {
  if (has_name_) unlink(temporary_.c_str());
}

absl::Status OutputFile::Reserve(uint64_t size) {
  // Any other failure only means that the file system cannot tell in advance.
  if (fallocate(fd_.get(), 0, 0, static_cast<off_t>(size)) != 0 &&
      (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
    return ErrnoError(absl::StrCat("cannot store ", FormatByteSize(size)));
  }
  return absl::OkStatus();
}

absl::Status OutputFile::Append(Bytes bytes) {
  const auto start = static_cast<off_t>(size_);
  while (!bytes.empty()) {
    const ssize_t count = write(fd_.get(), bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return ErrnoError("cannot write the file");
    bytes = bytes.subspan(count);
    size_ += count;
  }
  // The disk works while more arrives, rather than all at once in Commit.
  sync_file_range(fd_.get(), start, 0, SYNC_FILE_RANGE_WRITE);
  return absl::OkStatus();
}

absl::Status OutputFile::Close() {
  if (fsync(fd_.get()) != 0) return ErrnoError("cannot write the file");
  // A link cannot replace a file, so it goes by way of the temporary name.
  if (!has_name_ && linkat(AT_FDCWD, absl::StrCat("/proc/self/fd/", fd_.get()).c_str(), AT_FDCWD,
                           temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    return ErrnoError("cannot name the file");
  }
  has_name_ = true;
  fd_ = FileDescriptor();
  return absl::OkStatus();
}

absl::Status OutputFile::Commit() {
  if (fd_.valid()) FERRY_RETURN_IF_ERROR(Close());
  if (rename(temporary_.c_str(), path_.c_str()) != 0) return ErrnoError("cannot name the file");
  has_name_ = false;
  const FileDescriptor folder(open(path_.parent_path().c_str(), O_RDONLY | O_CLOEXEC));
  fsync(folder.get());
  return absl::OkStatus();
}

}  // namespace tensorferry
