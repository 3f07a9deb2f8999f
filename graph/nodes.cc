#include "graph/nodes.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

#include "base/limits.h"
#include "base/ownership.h"
#include "tensor/dtype.h"
#include "tensor/elementwise.h"
#include "tensor/strided.h"

namespace tensorferry {
namespace {

constexpr uint64_t kMaxLiteralSize = (uint64_t{2} << 30) - (1 << 20);  // Protobuf's limit.

// Refuses numbers that an integer dtype cannot hold exactly. A float dtype may round them.
template <typename Number>
absl::Status CheckNumbers(const google::protobuf::RepeatedField<Number>& numbers, DType dtype) {
  if (numbers.empty() || IsCommonFloat(dtype)) return absl::OkStatus();
  if (!HasArithmetic(dtype)) return Invalid("give a value of ", Absl(NameOf(dtype)), " as data");
  for (const Number number : numbers) {
    uint64_t narrow = 0;
    Number back = 0;
    ComputeOnHost(CastOf(DTypeOf<Number>(), &number, dtype, &narrow, 1));
    ComputeOnHost(CastOf(dtype, &narrow, DTypeOf<Number>(), &back, 1));
    if (back != number || (number < 0 && dtype == DType::kUInt64)) {
      return Invalid(Absl(NameOf(dtype)), " cannot hold ", number);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<InputName> InputName::Parse(absl::string_view text) {
  InputName name{text};
  name.is_control = absl::ConsumePrefix(&name.node, "^");
  const size_t colon = name.node.find(':');
  if (colon == absl::string_view::npos) return name;
  if (!absl::SimpleAtoi(name.node.substr(colon + 1), &name.output)) {
    return Invalid(Quoted(Std(text)), " is not like NAME or NAME:1");
  }
  name.node = name.node.substr(0, colon);
  return name;
}

absl::Status CheckNodeName(const std::string& name) {
  FERRY_RETURN_IF_ERROR(CheckSize("its name", name.size(), kMaxNodeNameSize));
  if (!name.empty() && name[0] != '^' && name.find(':') == std::string::npos) return {};
  return Invalid("a name must not be empty, begin with ^ or have a colon");
}

absl::Status AtNode(const std::string& name, const absl::Status& status) {
  return status.ok() ? status : WithContext("the node " + Quoted(name), status);
}

absl::StatusOr<Attrs> ReadAttrs(const AttrList& list) {
  Attrs attrs;
  for (const v1::Attr& attr : list) {
    const auto [entry, is_new] = attrs.try_emplace(attr.name());
    if (!is_new) return Invalid("it has the attr ", Quoted(attr.name()), " twice");
    switch (attr.value_case()) {
      case v1::Attr::kFlag:
        entry->second = attr.flag();
        break;
      case v1::Attr::kInteger:
        entry->second = attr.integer();
        break;
      case v1::Attr::kReal:
        entry->second = attr.real();
        break;
      case v1::Attr::kText:
        entry->second = attr.text();
        break;
      case v1::Attr::kIntegers:
        entry->second = std::vector(attr.integers().value().begin(), attr.integers().value().end());
        break;
      case v1::Attr::VALUE_NOT_SET:
        return Invalid("its attr ", Quoted(attr.name()), " has no value");
    }
  }
  return attrs;
}

void WriteAttrs(const Attrs& attrs, AttrList& list) {
  struct Writer {
    void operator()(bool flag) const { attr->set_flag(flag); }
    void operator()(int64_t integer) const { attr->set_integer(integer); }
    void operator()(double real) const { attr->set_real(real); }
    void operator()(const std::string& text) const { attr->set_text(text); }
    void operator()(const std::vector<int64_t>& integers) const {
      attr->mutable_integers()->mutable_value()->Add(integers.begin(), integers.end());
    }

    v1::Attr* attr;
  };
  for (const auto& [name, value] : attrs) {
    v1::Attr* attr = list.Add();
    attr->set_name(name);
    std::visit(Writer{attr}, value);
  }
}

absl::StatusOr<v1::Literal> MakeLiteral(const TensorView& value) {
  if (value.device != DeviceId()) {
    return Invalid("a constant's value must be in host memory; its node's device may be a GPU");
  }
  FERRY_ASSIGN_OR_RETURN(const StridedBytes bytes, StridedBytes::From(value, Access::kRead));
  FERRY_RETURN_IF_ERROR(CheckSize("its value", bytes.size(), kMaxLiteralSize));
  v1::Literal literal;
  literal.set_dtype(std::string(NameOf(value.dtype)));
  literal.mutable_shape()->Add(value.shape.begin(), value.shape.end());
  literal.set_origin(static_cast<uint32_t>(value.origin));
  literal.mutable_data()->resize(bytes.size());
  bytes.Pack(0, std::as_writable_bytes(std::span(*literal.mutable_data())));
  return literal;
}

absl::StatusOr<TensorView> DescribeLiteral(const v1::Literal& literal) {
  TensorView view;
  FERRY_ASSIGN_OR_RETURN(view.dtype, ParseDType(literal.dtype()));
  view.shape.assign(literal.shape().begin(), literal.shape().end());
  if (literal.origin() <= static_cast<uint32_t>(Origin::kTorch)) {
    view.origin = static_cast<Origin>(literal.origin());
  }
  FERRY_ASSIGN_OR_RETURN(const uint64_t size, CheckedByteSize(SizeOf(view.dtype), view.shape));
  const auto forms = {!literal.data().empty(), !literal.reals().empty(),
                      !literal.integers().empty(), literal.has_held()};
  if (std::count(forms.begin(), forms.end(), true) > 1) {
    return Invalid("its value has more than one of data, reals and integers");
  }
  const uint64_t numbers = literal.reals_size() + literal.integers_size();
  if (!literal.has_held() && literal.data().size() + numbers * SizeOf(view.dtype) != size) {
    return Invalid("its value is ", DescribeTensor(view.dtype, view.shape), ", but has ",
                   numbers + literal.data().size(), literal.data().empty() ? " numbers" : " bytes");
  }
  FERRY_RETURN_IF_ERROR(CheckNumbers(literal.reals(), view.dtype));
  FERRY_RETURN_IF_ERROR(CheckNumbers(literal.integers(), view.dtype));
  return view;
}

absl::Status CheckMayCrossGrpc(const v1::Literal& literal) {
  FERRY_ASSIGN_OR_RETURN(const TensorView view, DescribeLiteral(literal));
  if (literal.has_held() || view.byte_size() < kLargeConstant) return absl::OkStatus();
  return Invalid("its value takes ", FormatByteSize(view.byte_size()), ", and from ",
                 FormatByteSize(kLargeConstant),
                 " on only a worker can carry one: extend the graph through a worker's session");
}

absl::StatusOr<Tensor> ReadLiteral(const v1::Literal& literal) {
  FERRY_ASSIGN_OR_RETURN(TensorView view, DescribeLiteral(literal));
  const MemoryOwner memory(std::malloc(view.byte_size() + 1), std::free);
  if (memory == nullptr) return absl::ResourceExhaustedError("there is no memory for its value");
  view.data = memory.get();
  literal.data().copy(static_cast<char*>(view.data), literal.data().size());
  ComputeOnHost(
      CastOf(DType::kFloat64, literal.reals().data(), view.dtype, view.data, literal.reals_size()));
  ComputeOnHost(CastOf(DType::kInt64, literal.integers().data(), view.dtype, view.data,
                       literal.integers_size()));
  return Tensor(std::move(view), memory);
}

}  // namespace tensorferry
