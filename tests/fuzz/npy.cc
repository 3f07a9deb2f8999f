#include "tests/fuzz/tensor_file.h"

// The input is a header's text, and also all that follows the magic string.
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace tensorferry;
  const std::string text(data, size);
  const std::string magic = "\x93NUMPY";
  FuzzTensorFile(magic + text);
  FuzzTensorFile(magic + LittleEndian<uint16_t>(1) + LittleEndian<uint16_t>(size) + text);
  FuzzTensorFile(magic + LittleEndian<uint16_t>(3) + LittleEndian<uint32_t>(size) + text);
  return 0;
}
