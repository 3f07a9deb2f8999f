#include "graph/ops/signature.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"

#include "base/limits.h"
#include "tensor/dtype.h"

namespace tensorferry {
namespace {

constexpr char kAnyNumber[] = "...";

bool IsVariable(absl::string_view type) { return !type.empty() && absl::ascii_isupper(type[0]); }

absl::Status CheckType(absl::string_view type) {
  if (type == "any" || type == "dtype" || ParseDType(Std(type)).ok()) return absl::OkStatus();
  if (IsVariable(type) && std::all_of(type.begin(), type.end(), absl::ascii_isalnum)) return {};
  return Invalid(Quoted(Std(type)),
                 " is neither a dtype such as float32, any, dtype, nor a variable such as T");
}

std::string Describe(const v1::OpSignature& signature) {
  return Printable(
      absl::StrCat(signature.name(), "(", absl::StrJoin(signature.inputs(), ", "), ")"));
}

// The dtypes that a signature's type variables, such as T, stand for in one node.
class Bindings {
 public:
  explicit Bindings(const Attrs& attrs) : attrs_(attrs) {}

  // `first_seen` binds a variable that is still free.
  absl::StatusOr<std::optional<DType>> Resolve(absl::string_view type,
                                               std::optional<DType> first_seen) {
    if (type == "any") return std::optional<DType>();
    if (IsVariable(type)) {
      std::optional<DType>& bound = variables_[type];
      if (!bound) bound = first_seen;
      return bound;
    }
    if (type == "dtype") {
      const auto attr = attrs_.find("dtype");
      const auto* text = attr == attrs_.end() ? nullptr : std::get_if<std::string>(&attr->second);
      if (text == nullptr) return Invalid("it needs the attr \"dtype\", as text");
      type = *text;
    }
    FERRY_ASSIGN_OR_RETURN(const DType dtype, ParseDType(Std(type)));
    return std::optional(dtype);
  }

 private:
  const Attrs& attrs_;
  std::map<absl::string_view, std::optional<DType>> variables_;
};

}  // namespace

v1::OpSignature SignatureOf(const Op& op) {
  v1::OpSignature signature;
  signature.set_name(op.name);
  signature.mutable_inputs()->Add(op.inputs.begin(), op.inputs.end());
  signature.mutable_outputs()->Add(op.outputs.begin(), op.outputs.end());
  signature.set_on_host(op.on_host);
  signature.set_on_gpu(op.on_gpu);
  if (op.source) signature.set_kind(v1::OpSignature::SOURCE);
  if (op.sink) signature.set_kind(v1::OpSignature::SINK);
  return signature;
}

absl::Status CheckSignature(const v1::OpSignature& signature) {
  const std::string& name = signature.name();
  if (name.empty() || !IsUtf8(name)) return Invalid("its name must be UTF-8, and not empty");
  FERRY_RETURN_IF_ERROR(CheckSize("its name", name.size(), kMaxNodeNameSize));
  FERRY_RETURN_IF_ERROR(CheckCount("inputs", signature.inputs_size(), kMaxOpArguments));
  FERRY_RETURN_IF_ERROR(CheckCount("outputs", signature.outputs_size(), kMaxOpArguments));
  if (!signature.on_host() && !signature.on_gpu()) return Invalid("it runs on no device");
  for (const std::string& type : signature.inputs()) {
    const bool is_last = &type == &*signature.inputs().rbegin();
    FERRY_RETURN_IF_ERROR(CheckType(absl::StripSuffix(type, is_last ? kAnyNumber : "")));
  }
  for (const std::string& type : signature.outputs()) FERRY_RETURN_IF_ERROR(CheckType(type));
  return absl::OkStatus();
}

absl::StatusOr<DTypes> InferDTypes(const v1::OpSignature& signature, const DTypes& inputs,
                                   const Attrs& attrs) {
  const auto& types = signature.inputs();
  const bool open = !types.empty() && absl::EndsWith(*types.rbegin(), kAnyNumber);
  const size_t fixed = types.size() - (open ? 1 : 0);
  if (inputs.size() < fixed || (inputs.size() > fixed && !open)) {
    return Invalid("it has ", inputs.size(), " inputs, but ", Describe(signature), " takes ",
                   open ? "at least " : "", fixed);
  }
  Bindings bindings(attrs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto type = absl::StripSuffix(types[static_cast<int>(std::min(i, fixed))], kAnyNumber);
    FERRY_ASSIGN_OR_RETURN(const std::optional<DType> wanted, bindings.Resolve(type, inputs[i]));
    const std::optional<DType>& given = inputs[i];
    if (!wanted || !given || wanted == given) continue;
    return Invalid("its input ", i, " is ", Absl(NameOf(*given)), " where ", Describe(signature),
                   " needs ", Absl(NameOf(*wanted)));
  }
  DTypes outputs;
  for (const std::string& type : signature.outputs()) {
    FERRY_ASSIGN_OR_RETURN(outputs.emplace_back(), bindings.Resolve(type, std::nullopt));
  }
  return outputs;
}

}  // namespace tensorferry
