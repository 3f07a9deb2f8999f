#include "graph/nodes.h"

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

#include "base/limits.h"

namespace tensorferry {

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

}  // namespace tensorferry
