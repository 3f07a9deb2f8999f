#include "formats/npy.h"

#include <cstring>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"

#include "base/dtype.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/python_literal.h"
#include "formats/shape.h"

namespace tensorferry {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kSizeFieldAt = kMagic.size() + 2;

// Where the header's text starts: version 1 has a shorter size field.
size_t TextStart(std::string_view preamble) {
  return kSizeFieldAt + (preamble[kMagic.size()] == 1 ? 2 : 4);
}

struct Element {
  uint64_t size = 0;
  std::optional<DType> dtype = std::nullopt;
  bool big_endian = false;
};

std::optional<DType> NumericType(absl::string_view code) {
  using enum DType;
  static constexpr std::pair<const char*, DType> kCodes[] = {
      {"b1", kBool},      {"i1", kInt8},      {"i2", kInt16},       {"i4", kInt32},
      {"i8", kInt64},     {"u1", kUInt8},     {"u2", kUInt16},      {"u4", kUInt32},
      {"u8", kUInt64},    {"f2", kFloat16},   {"f4", kFloat32},     {"f8", kFloat64},
      {"f16", kFloat128}, {"c8", kComplex64}, {"c16", kComplex128}, {"c32", kComplex256}};
  for (const auto& [known, dtype] : kCodes) {
    if (code == known) return dtype;
  }
  return std::nullopt;
}

// Such as "<f4", "|S10" or "<M8[ns]".
absl::StatusOr<Element> ParseTypeCode(const std::string& text) {
  absl::string_view code = text;
  if (!code.empty() && absl::StrContains("<>|=", code[0])) code.remove_prefix(1);
  if (absl::StartsWith(code, "O")) {
    return Invalid("the array holds pickled Python objects, not tensors");
  }
  if (const std::optional<DType> dtype = NumericType(code)) {
    return Element{SizeOf(*dtype), dtype, text[0] == '>'};
  }
  uint32_t count = 0;
  if (code.empty() || !absl::StrContains("SUVMm", code[0]) ||
      !absl::SimpleAtoi(code.substr(1, code.find('[') - 1), &count)) {
    return Invalid("the dtype ", Quoted(text), " is unknown");
  }
  return Element{uint64_t{count} * (code[0] == 'U' ? 4 : 1)};
}

// A type code, or a record's fields: (name, type) or (name, type, shape) each.
absl::StatusOr<Element> ParseDescription(const Json& description) {
  if (description.is_string()) return ParseTypeCode(description.get<std::string>());
  absl::Status malformed = Invalid("the header's 'descr' is missing or malformed");
  if (!description.is_array()) return malformed;
  Element record;
  for (const Json& field : description) {
    if (!field.is_array() || field.size() < 2) return malformed;
    const std::optional<Dims> shape = field.size() > 2 ? DimsFrom(field[2]) : Dims();
    if (!shape) return malformed;
    FERRY_ASSIGN_OR_RETURN(const Element element, ParseDescription(field[1]));
    FERRY_ASSIGN_OR_RETURN(const uint64_t size, CheckedByteSize(element.size, *shape));
    record.size += size;
    if (record.size > std::numeric_limits<int64_t>::max()) return malformed;
  }
  return record;
}

}  // namespace

bool IsNpy(std::string_view preamble) { return preamble.starts_with(kMagic); }

absl::StatusOr<uint64_t> NpyHeaderSize(std::string_view preamble) {
  const int version = static_cast<uint8_t>(preamble[kMagic.size()]);
  if (version < 1 || version > 3)
    return Invalid("the .npy version ", version, " is unknown; 1 to 3 are");
  const size_t start = TextStart(preamble);
  uint32_t text_size = 0;
  if (preamble.size() >= start)
    std::memcpy(&text_size, &preamble[kSizeFieldAt], start - kSizeFieldAt);
  return start + text_size;
}

absl::StatusOr<TensorFile> ParseNpyHeader(std::string_view header) {
  const absl::StatusOr<Json> root = ParsePythonLiteral(header.substr(TextStart(header)));
  if (!root.ok()) return WithContext("the header is malformed", root.status());
  if (!root->is_object()) return Invalid("the header is not a dict");
  FERRY_ASSIGN_OR_RETURN(const Element element, ParseDescription(root->value("descr", Json())));
  const std::optional<Dims> shape = DimsFrom(root->value("shape", Json()));
  if (!shape) return Invalid("the header's 'shape' is missing or not whole numbers");
  const Json order = root->value("fortran_order", Json());
  if (!order.is_boolean())
    return Invalid("the header's 'fortran_order' is missing or not True or False");
  FERRY_ASSIGN_OR_RETURN(const uint64_t size, CheckedByteSize(element.size, *shape));
  return TensorFile{
      FileFormat::kNpy,
      {{"", element.dtype, *shape, header.size(), size, order.get<bool>(), element.big_endian}},
      {}};
}

}  // namespace tensorferry
