#include "formats/npy.h"

#include <cstring>

#include "base/status.h"
#include "formats/numpy_dtype.h"
#include "formats/python_literal.h"
#include "tensor/dtype.h"

namespace tensorferry {
namespace {

using Kind = PythonValue::Kind;

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kSizeFieldAt = kMagic.size() + 2;

// Where the header's text starts: version 1 has a shorter size field.
size_t TextStart(std::string_view preamble) {
  return kSizeFieldAt + (preamble[kMagic.size()] == 1 ? 2 : 4);
}

// As in Python, the last of several with one key counts.
PythonValue Find(const PythonValue& dict, std::string_view key) {
  for (size_t i = dict.items.size(); i > 0; i -= 2) {
    if (dict.items[i - 2].text == key) return dict.items[i - 1];
  }
  return {};
}

}  // namespace

bool IsNpy(std::string_view preamble) { return preamble.starts_with(kMagic); }

absl::StatusOr<uint64_t> NpyHeaderSize(std::string_view preamble) {
  const int version = static_cast<uint8_t>(preamble[kMagic.size()]);
  if (version < 1 || version > 3) {
    return Redactable("the .npy version is unknown; 1 to 3 are",
                      Invalid("the .npy version ", version, " is unknown; 1 to 3 are"));
  }
  const size_t start = TextStart(preamble);
  uint32_t text_size = 0;
  if (preamble.size() >= start)
    std::memcpy(&text_size, &preamble[kSizeFieldAt], start - kSizeFieldAt);
  return start + text_size;
}

absl::StatusOr<TensorFile> ParseNpyHeader(std::string_view header) {
  const absl::StatusOr<PythonValue> root = ParsePythonLiteral(header.substr(TextStart(header)));
  if (!root.ok()) return WithContext("the header is malformed", root.status());
  if (root->kind != Kind::kDict) return Invalid("the header is not a dict");
  FERRY_ASSIGN_OR_RETURN(const NumpyDType element, ParseNumpyDType(Find(*root, "descr")));
  const std::optional<Dims> shape = ShapeFrom(Find(*root, "shape"));
  if (!shape) return Invalid("the header's 'shape' is missing or not whole numbers");
  const PythonValue order = Find(*root, "fortran_order");
  if (order.kind != Kind::kBool)
    return Invalid("the header's 'fortran_order' is missing or not True or False");
  const absl::StatusOr<uint64_t> size = CheckedByteSize(element.size, *shape);
  if (!size.ok()) return Redactable("the header's 'shape' is too large", size.status());
  return TensorFile{
      FileFormat::kNpy,
      {{"", element.dtype, *shape, header.size(), *size, order.number != 0, element.big_endian}},
      {}};
}

}  // namespace tensorferry
