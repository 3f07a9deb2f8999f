#include "formats/npy.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

#include "base/status.h"
#include "formats/python_literal.h"
#include "tensor/dtype.h"
#include "tensorferry/tensor.h"

namespace tensorferry {
namespace {

using Kind = PythonValue::Kind;

// The `descr` of a header, which may have any spelling that numpy.dtype takes on 64-bit Linux.
struct NumpyDType {
  uint64_t size = 0;
  std::optional<DType> dtype = std::nullopt;  // Unset unless it is one number.
  bool big_endian = false;
  uint64_t character_size = 0;  // Of text or bytes whose length is still to be given.
};

absl::StatusOr<NumpyDType> ParseNumpyDType(const PythonValue& descr);

// Nothing unless `value` is a tuple or list of whole numbers from 0 up.
std::optional<Dims> ShapeFrom(const PythonValue& value) {
  if (!value.is_sequence()) return std::nullopt;
  Dims shape;
  for (const PythonValue& item : value.items) {
    if (item.kind != Kind::kCount) return std::nullopt;
    shape.push_back(item.number);
  }
  return shape;
}

// Each type's kind and size, and then its other names.
constexpr std::pair<const char*, std::optional<DType>> kNumpyTypes[] = {
    {"b1 ? bool bool_", DType::kBool},
    {"i1 b int8 byte", DType::kInt8},
    {"i2 h int16 short", DType::kInt16},
    {"i4 i int32 intc", DType::kInt32},
    {"i8 l q n p int64 int int_ intp long longlong", DType::kInt64},
    {"u1 B uint8 ubyte", DType::kUInt8},
    {"u2 H uint16 ushort", DType::kUInt16},
    {"u4 I uint32 uintc", DType::kUInt32},
    {"u8 L Q N P uint64 uint uintp ulong ulonglong", DType::kUInt64},
    {"f2 e float16 half", DType::kFloat16},
    {"f4 f float32 single", DType::kFloat32},
    {"f8 d float64 float double", DType::kFloat64},
    {"f16 g float128 longdouble", DType::kFloat128},
    {"c8 F complex64 csingle", DType::kComplex64},
    {"c16 D complex128 complex cdouble", DType::kComplex128},
    {"c32 G complex256 clongdouble", DType::kComplex256},
    {"M8 M datetime64", std::nullopt},
    {"m8 m timedelta64", std::nullopt},
    {"S0 S a bytes bytes_", std::nullopt},
    {"S1 c", std::nullopt},
    {"U0 U str str_ unicode", std::nullopt},
    {"V0 V void", std::nullopt},
    {"O8 O O4 T object object_", std::nullopt},
};

absl::Status Malformed() { return Invalid("the header's 'descr' is missing or malformed"); }
absl::Status Unknown() { return Invalid("the header's 'descr' names an unknown dtype"); }

// Whether `text` started with the mark of a byte order, and that was the big-endian one.
bool TakeOrder(absl::string_view& text) {
  if (text.empty() || !absl::StrContains("<>|=", text[0])) return false;
  return std::exchange(text, text.substr(1))[0] == '>';
}

// Such as "f4", "d", "float64", "S10" or "M8[ns]".
absl::StatusOr<NumpyDType> ParseName(absl::string_view text, bool big_endian) {
  const size_t unit = absl::EndsWith(text, "]") ? text.find('[') : absl::string_view::npos;
  std::string code(text.substr(0, unit));
  uint32_t count = 0;
  if (!code.empty() && absl::SimpleAtoi(code.substr(1), &count)) {
    code = absl::StrCat(code[0] == 'a' ? "S" : code.substr(0, 1), count);
  }
  std::optional<DType> dtype;
  for (const auto& [list, known] : kNumpyTypes) {
    const std::vector<absl::string_view> names = absl::StrSplit(list, ' ');
    if (std::find(names.begin(), names.end(), code) == names.end()) continue;
    code = std::string(names[0]);
    dtype = known;
  }
  if (code == "M8" || code == "m8") return NumpyDType{8};
  if (code.empty() || unit != absl::string_view::npos) return Unknown();
  if (dtype) return NumpyDType{SizeOf(*dtype), dtype, big_endian};
  if (code == "O8") return Invalid("the array holds pickled Python objects, not tensors");
  if (!absl::StrContains("SUV", code[0]) || !absl::SimpleAtoi(code.substr(1), &count)) {
    return Unknown();
  }
  const uint64_t width = code[0] == 'U' ? 4 : 1;
  return NumpyDType{.size = count * width, .character_size = count == 0 ? width : 0};
}

// As numpy.dtype((base, more)): `more` is a length of text, a sub-array's shape, or a second view
// of the same bytes.
absl::StatusOr<NumpyDType> Extend(const NumpyDType& base, const PythonValue& more) {
  const bool is_count = more.kind == Kind::kCount;
  const std::optional<Dims> shape = is_count ? Dims{more.number} : ShapeFrom(more);
  if (!shape) {
    FERRY_ASSIGN_OR_RETURN(const NumpyDType view, ParseNumpyDType(more));
    if (base.character_size != 0) return NumpyDType{view.size};
    if (view.size != base.size) return Malformed();
    return base;
  }
  const absl::StatusOr<uint64_t> size = CheckedByteSize(
      is_count && base.character_size != 0 ? base.character_size : base.size, *shape);
  if (!size.ok()) return Malformed();
  return *size == base.size ? base : NumpyDType{*size};
}

absl::Status AddField(const NumpyDType& field, NumpyDType& record) {
  record.size += field.size;
  return record.size > std::numeric_limits<int64_t>::max() ? Malformed() : absl::OkStatus();
}

// A name, perhaps after a byte order and a shape: ">f4" or "(2,3)f4". Commas make a record.
absl::StatusOr<NumpyDType> ParseText(absl::string_view text) {
  NumpyDType record;
  for (bool first = true; first || !text.empty(); first = false) {
    bool big_endian = TakeOrder(text);
    const absl::string_view repeats = text.substr(0, text.find_first_not_of("() ,0123456789"));
    text.remove_prefix(repeats.size());
    big_endian |= TakeOrder(text);
    const absl::string_view name = text.substr(0, text.find(','));
    text.remove_prefix(name.size());
    FERRY_ASSIGN_OR_RETURN(NumpyDType field,
                           ParseName(absl::StripTrailingAsciiWhitespace(name), big_endian));
    if (!repeats.empty()) {
      const absl::StatusOr<PythonValue> shape = ParsePythonLiteral(absl::StrCat("(", repeats, ")"));
      if (!shape.ok()) return Malformed();
      FERRY_ASSIGN_OR_RETURN(field, Extend(field, *shape));
    }
    if (!absl::ConsumePrefix(&text, ",") && first) return field;
    FERRY_RETURN_IF_ERROR(AddField(field, record));
    text = absl::StripLeadingAsciiWhitespace(text);
  }
  return record;
}

absl::StatusOr<NumpyDType> ParseNumpyDType(const PythonValue& descr) {
  if (descr.kind == Kind::kText) return ParseText(descr.text);
  if (descr.kind == Kind::kTuple && descr.items.size() >= 2) {
    FERRY_ASSIGN_OR_RETURN(const NumpyDType base, ParseNumpyDType(descr.items[0]));
    return Extend(base, descr.items[1]);
  }
  if (descr.kind != Kind::kList) return Malformed();
  NumpyDType record;
  for (const PythonValue& entry : descr.items) {  // (name, type) or (name, type, shape).
    if (!entry.is_sequence() || entry.items.size() < 2 || entry.items.size() > 3)
      return Malformed();
    FERRY_ASSIGN_OR_RETURN(NumpyDType field, ParseNumpyDType(entry.items[1]));
    if (entry.items.size() == 3) {
      FERRY_ASSIGN_OR_RETURN(field, Extend(field, entry.items[2]));
    }
    FERRY_RETURN_IF_ERROR(AddField(field, record));
  }
  return record;
}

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
