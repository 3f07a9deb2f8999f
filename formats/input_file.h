#pragma once

#include <sys/stat.h>

#include <string>

#include "absl/status/statusor.h"

#include "base/system.h"
#include "formats/tensor_file.h"
#include "tensor/strided.h"

namespace tensorferry {

// An open tensor file whose header has been checked. It is read rather than mapped, so that a file
// that shrinks gives an error and not SIGBUS. Any thread may read from it.
class InputFile {
 public:
  static absl::StatusOr<InputFile> Open(const std::string& path);

  const TensorFile& contents() const { return contents_; }
  const std::string& header() const { return header_; }
  uint64_t size() const { return opened_.st_size; }

  // Fails if the file has been written to since it was opened.
  absl::Status Read(uint64_t offset, MutableBytes to) const;

 private:
  absl::Status ReadHeader();

  FileDescriptor fd_;
  struct stat opened_ {};
  std::string header_;
  TensorFile contents_;
};

}  // namespace tensorferry
