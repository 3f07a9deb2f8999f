#include "graph/ops/builtin_ops.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "graph/nodes.h"
#include "tensor/dtype.h"
#include "tensor/elementwise.h"

namespace tensorferry {
namespace {

// Removes each attr that it reads, so that Finish can report a misspelt one.
class AttrReader {
 public:
  explicit AttrReader(Attrs attrs) : attrs_(std::move(attrs)) {}

  void Read(const char* name, int64_t& out) {
    out = Take<int64_t>(name, "an integer").value_or(out);
  }
  void Read(const char* name, std::string& out) {
    out = Take<std::string>(name, "text").value_or(out);
  }
  void Read(const char* name, std::optional<Dims>& out) {
    if (const auto list = Take<std::vector<int64_t>>(name, "integers")) {
      out.emplace(list->begin(), list->end());
    }
  }
  void Read(const char* name, DType& out) {
    const std::optional<std::string> text = Take<std::string>(name, "text");
    const absl::StatusOr<DType> dtype =
        text ? ParseDType(*text) : Invalid("it needs the attr ", Quoted(name));
    status_.Update(dtype.status());
    out = dtype.value_or(out);
  }

  absl::Status Finish() const {
    if (attrs_.empty()) return status_;
    return Invalid("its op has no attr ", Quoted(attrs_.begin()->first));
  }

 private:
  template <typename T>
  std::optional<T> Take(const char* name, const char* kind) {
    const auto attr = attrs_.extract(name);
    if (attr.empty()) return std::nullopt;
    if (const T* value = std::get_if<T>(&attr.mapped())) return *value;
    status_.Update(Invalid("its attr ", Quoted(name), " must be ", kind));
    return std::nullopt;
  }

  Attrs attrs_;
  absl::Status status_;
};

absl::Status CheckSettings(Builtin op, const v1::Node& node, BuiltinSettings& settings) {
  if (op == Builtin::kCast) return CheckArithmetic(settings.dtype);
  if (op == Builtin::kConstant) {
    if (!node.has_value()) return Invalid("it needs a value");
    FERRY_ASSIGN_OR_RETURN(const TensorView value, DescribeLiteral(node.value()));
    settings.dtype = value.dtype;
    settings.shape = value.shape;
  }
  if (op == Builtin::kVariable && !settings.shape) return Invalid("it needs the attr \"shape\"");
  Dims shape = settings.shape.value_or(Dims());
  if (op == Builtin::kPlaceholder)
    std::replace(shape.begin(), shape.end(), int64_t{-1}, int64_t{1});
  return CheckedByteSize(SizeOf(settings.dtype), shape).status();
}

}  // namespace

const std::vector<v1::OpSignature>& BuiltinSignatures() {
  static const auto* const kSignatures = [] {
    auto* signatures = new std::vector<v1::OpSignature>;
    for (const Op& op : std::initializer_list<Op>{{"placeholder", {}, {"dtype"}},
                                                  {"constant", {}, {"any"}},
                                                  {"variable", {}, {"dtype"}},
                                                  {"assign", {"T", "T"}, {"T"}},
                                                  {"assign_add", {"T", "T"}, {"T"}},
                                                  {"identity", {"T"}, {"T"}},
                                                  {"slice", {"T"}, {"T"}},
                                                  {"concat", {"T", "T..."}, {"T"}},
                                                  {"add", {"T", "T"}, {"T"}},
                                                  {"cast", {"any"}, {"dtype"}}}) {
      signatures->emplace_back(SignatureOf(op)).set_on_gpu(true);
    }
    return signatures;
  }();
  return *kSignatures;
}

std::optional<Builtin> FindBuiltin(const std::string& op) {
  for (size_t i = 0; i < BuiltinSignatures().size(); ++i) {
    if (BuiltinSignatures()[i].name() == op) return static_cast<Builtin>(i);
  }
  return std::nullopt;
}

absl::StatusOr<BuiltinSettings> BuiltinSettings::Read(Builtin op, const v1::Node& node) {
  using enum Builtin;
  FERRY_ASSIGN_OR_RETURN(Attrs attrs, ReadAttrs(node.attr()));
  AttrReader reader(std::move(attrs));
  BuiltinSettings settings;
  if (op == kPlaceholder || op == kVariable || op == kCast) reader.Read("dtype", settings.dtype);
  if (op == kPlaceholder || op == kVariable) reader.Read("shape", settings.shape);
  if (op == kVariable) reader.Read("container", settings.container);
  if (op == kSlice || op == kConcat) reader.Read("dim", settings.dim);
  if (op == kSlice) {
    reader.Read("start", settings.start);
    reader.Read("stop", settings.stop);
  }
  FERRY_RETURN_IF_ERROR(reader.Finish());
  FERRY_RETURN_IF_ERROR(CheckSettings(op, node, settings));
  return settings;
}

absl::Status CheckArithmetic(DType dtype) {
  if (HasArithmetic(dtype)) return absl::OkStatus();
  return Invalid("it works on bool, integers, float16, bfloat16, float32 and float64, not on ",
                 Absl(NameOf(dtype)));
}

}  // namespace tensorferry
