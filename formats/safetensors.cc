#include "formats/safetensors.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include <nlohmann/json.hpp>

#include "base/status.h"
#include "base/text.h"
#include "tensor/dtype.h"

namespace tensorferry {
namespace {

using Json = nlohmann::json;

constexpr size_t kSizeField = 8;

struct StoredType {
  std::string_view name;
  int bits;
  std::optional<DType> dtype;
};

constexpr auto kSafetensorsTypes = std::to_array<StoredType>({
    {"BOOL", 8, DType::kBool},
    {"I8", 8, DType::kInt8},
    {"I16", 16, DType::kInt16},
    {"I32", 32, DType::kInt32},
    {"I64", 64, DType::kInt64},
    {"U8", 8, DType::kUInt8},
    {"U16", 16, DType::kUInt16},
    {"U32", 32, DType::kUInt32},
    {"U64", 64, DType::kUInt64},
    {"F16", 16, DType::kFloat16},
    {"BF16", 16, DType::kBFloat16},
    {"F32", 32, DType::kFloat32},
    {"F64", 64, DType::kFloat64},
    {"C64", 64, DType::kComplex64},
    {"F8_E4M3", 8, DType::kFloat8E4M3FN},
    {"F8_E4M3FNUZ", 8, DType::kFloat8E4M3FNUZ},
    {"F8_E5M2", 8, DType::kFloat8E5M2},
    {"F8_E5M2FNUZ", 8, DType::kFloat8E5M2FNUZ},
    {"F8_E8M0", 8, DType::kFloat8E8M0FNU},
    {"F6_E2M3", 6, std::nullopt},
    {"F6_E3M2", 6, std::nullopt},
    {"F4", 4, DType::kFloat4E2M1FNx2},
});

// Finds what parsing into a map would hide: a name given twice. It also bounds the nesting.
class StructureCheck : public nlohmann::json_sax<Json> {
 public:
  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_unsigned(number_unsigned_t) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool start_object(size_t) override { return Enter(); }
  bool end_object() override { return Exit(); }
  bool start_array(size_t) override { return Enter(); }
  bool end_array() override { return Exit(); }
  bool key(string_t& name) override {
    return names_.back().insert(name).second ||
           Fail(Redactable("the header has a name twice",
                           Invalid("the header has ", Quoted(name), " twice")));
  }
  bool parse_error(size_t position, const std::string&, const Json::exception&) override {
    return Fail(Invalid("the header is not valid JSON at byte ", kSizeField + position));
  }

  const absl::Status& status() const { return status_; }

 private:
  bool Enter() {
    names_.emplace_back();
    return names_.size() < 64 || Fail(Invalid("the header's JSON is nested too deeply"));
  }
  bool Exit() {
    names_.pop_back();
    return true;
  }
  bool Fail(absl::Status status) {
    status_ = std::move(status);
    return false;
  }

  std::vector<std::set<std::string>> names_;
  absl::Status status_;
};

// Nothing unless `list` is an array of whole numbers from 0 up.
std::optional<Dims> DimsFrom(const Json& list) {
  if (!list.is_array()) return std::nullopt;
  Dims dims;
  for (const Json& item : list) {
    if (!item.is_number_unsigned() || item.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
      return std::nullopt;
    }
    dims.push_back(item.get<int64_t>());
  }
  return dims;
}

absl::StatusOr<StoredTensor> ParseTensor(const Json& entry, uint64_t header_size) {
  if (!entry.is_object()) return Invalid("its entry is not an object");
  const Json type_name = entry.value("dtype", Json());
  const auto* type = std::find_if(
      kSafetensorsTypes.begin(), kSafetensorsTypes.end(), [&](const StoredType& known) {
        return type_name.is_string() && type_name.get_ref<const std::string&>() == known.name;
      });
  if (type == kSafetensorsTypes.end()) {
    if (!type_name.is_string()) return Invalid("its dtype is missing or not text");
    return Redactable("its dtype is unknown",
                      Invalid("its dtype ", Quoted(type_name.get<std::string>()), " is unknown"));
  }
  std::optional<Dims> shape = DimsFrom(entry.value("shape", Json()));
  if (!shape) return Invalid("its shape is not a list of whole numbers from 0 up");
  const Dims offsets = DimsFrom(entry.value("data_offsets", Json())).value_or(Dims());
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    return Invalid("its data_offsets are not a start and an end");
  }
  const absl::StatusOr<uint64_t> bits = CheckedByteSize(type->bits, *shape);
  if (!bits.ok()) return Redactable("its shape is too large", bits.status());
  const auto size = static_cast<uint64_t>(offsets[1] - offsets[0]);
  if (*bits % 8 != 0) return Invalid("its bits do not fill whole bytes");
  if (*bits / 8 != size) {
    return Redactable("its shape does not fit its data_offsets",
                      Invalid(Absl(type->name), "[", absl::StrJoin(*shape, ","), "] takes ",
                              *bits / 8, " bytes, but its data_offsets span ", size));
  }
  std::optional<DType> dtype = type->dtype;
  // The file counts F4 values, and programs count pairs along the last dimension.
  if (dtype == DType::kFloat4E2M1FNx2) {
    if (shape->back() % 2 == 0) {
      shape->back() /= 2;
    } else {
      dtype.reset();
    }
  }
  return StoredTensor{"", dtype, *shape, header_size + offsets[0], size};
}

absl::Status ParseMetadata(const Json& entry, Metadata& metadata) {
  if (!entry.is_object() && !entry.is_null()) return Invalid("__metadata__ is not an object");
  for (const auto& [key, value] : entry.items()) {
    if (!value.is_string()) {
      return Redactable("a __metadata__ value is not text",
                        Invalid("the __metadata__ value of ", Quoted(key), " is not text"));
    }
    metadata[key] = value.get<std::string>();
  }
  return absl::OkStatus();
}

absl::Status SortAndCheckLayout(std::vector<StoredTensor>& tensors, uint64_t header_size) {
  std::stable_sort(tensors.begin(), tensors.end(), [](const auto& a, const auto& b) {
    return std::tie(a.offset, a.size) < std::tie(b.offset, b.size);
  });
  uint64_t end = header_size;
  for (size_t i = 0; i < tensors.size(); end += tensors[i++].size) {
    if (tensors[i].offset < end) {
      return Redactable("two tensors overlap",
                        Invalid("the tensors ", Quoted(tensors[i - 1].name), " and ",
                                Quoted(tensors[i].name), " overlap"));
    }
    if (tensors[i].offset > end) {
      return Redactable("there is a gap before a tensor",
                        Invalid("there is a gap of ", tensors[i].offset - end,
                                " bytes before the tensor ", Quoted(tensors[i].name)));
    }
  }
  return absl::OkStatus();
}

}  // namespace

bool IsSafetensors(std::string_view preamble) {
  // It has no magic number, but no header is 2^48 bytes long.
  const char first = preamble[kSizeField];
  return preamble[6] == 0 && preamble[7] == 0 && (first == '{' || absl::ascii_isspace(first));
}

absl::StatusOr<uint64_t> SafetensorsHeaderSize(std::string_view preamble) {
  uint64_t json_size = 0;
  std::memcpy(&json_size, preamble.data(), kSizeField);
  if (json_size < 2) return Invalid("the header is empty");
  return kSizeField + json_size;
}

absl::StatusOr<TensorFile> ParseSafetensorsHeader(std::string_view header) {
  const std::string_view text = header.substr(kSizeField);
  if (StructureCheck check; !Json::sax_parse(text, &check)) return check.status();
  const Json root = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!root.is_object()) return Invalid("the header is not a JSON object");

  TensorFile file;
  for (const auto& [name, entry] : root.items()) {
    if (name == "__metadata__") {
      FERRY_RETURN_IF_ERROR(ParseMetadata(entry, file.metadata));
      continue;
    }
    absl::StatusOr<StoredTensor> tensor = ParseTensor(entry, header.size());
    if (!tensor.ok()) {
      return Redactable(
          absl::StrCat("a tensor is malformed: ", Redacted(tensor.status()).message()),
          WithContext("the tensor " + Quoted(name), tensor.status()));
    }
    file.tensors.emplace_back(*std::move(tensor)).name = name;
  }
  FERRY_RETURN_IF_ERROR(SortAndCheckLayout(file.tensors, header.size()));
  return file;
}

absl::StatusOr<std::string> MakeSafetensorsHeader(TensorGroup tensors, const Metadata& metadata) {
  std::stable_sort(tensors.begin(), tensors.end(), [](const auto& a, const auto& b) {
    return SizeOf(a.second.dtype) > SizeOf(b.second.dtype);
  });
  Json root = {{"__metadata__", metadata}};
  uint64_t end = 0;
  for (const auto& [name, tensor] : tensors) {
    const auto* type = std::find_if(
        kSafetensorsTypes.begin(), kSafetensorsTypes.end(),
        [dtype = tensor.dtype](const StoredType& known) { return known.dtype == dtype; });
    if (type == kSafetensorsTypes.end()) {
      return Invalid(".safetensors has no type for ", Quoted(name), ", which is ",
                     Absl(NameOf(tensor.dtype)));
    }
    if (!IsUtf8(name) || root.contains(name))
      return Invalid(".safetensors cannot have a tensor named ", Quoted(name));
    std::vector shape(tensor.shape.begin(), tensor.shape.end());
    if (tensor.dtype == DType::kFloat4E2M1FNx2) {
      if (shape.empty() || __builtin_mul_overflow(shape.back(), 2, &shape.back())) {
        return Invalid(".safetensors has no shape for ", Quoted(name), ", which is ",
                       DescribeTensor(tensor.dtype, tensor.shape),
                       "; F4 doubles the last dimension");
      }
    }
    root[name] = {
        {"dtype", type->name}, {"shape", shape}, {"data_offsets", {end, end + tensor.byte_size()}}};
    end += tensor.byte_size();
  }
  std::string text = root.dump();
  text.resize((text.size() + kSizeField - 1) / kSizeField * kSizeField, ' ');
  const uint64_t size = text.size();
  return std::string(reinterpret_cast<const char*>(&size), kSizeField) + text;
}

}  // namespace tensorferry
