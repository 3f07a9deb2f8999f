#include "tests/fuzz/tensor_file.h"

// The input is a header's text, and also a whole file.
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace tensorferry;
  const std::string text(data, size);
  FuzzTensorFile(text);
  FuzzTensorFile(LittleEndian<uint64_t>(size) + text);
  return 0;
}
