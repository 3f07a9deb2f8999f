#include "formats/python_literal.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

using Json = nlohmann::json;

constexpr int kDeepest = 64;

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(Absl(text)) {}

  absl::StatusOr<Json> Whole() {
    FERRY_ASSIGN_OR_RETURN(Json value, Value(0));
    if (!absl::StripAsciiWhitespace(rest_).empty()) return Unexpected();
    return value;
  }

 private:
  absl::StatusOr<Json> Value(int depth) {
    if (depth > kDeepest) return Invalid("it is nested too deeply");
    if (Take("{")) return Items(Json::object(), "}", depth);
    if (Take("[")) return Items(Json::array(), "]", depth);
    if (Take("(")) return Items(Json::array(), ")", depth);
    if (Take("True")) return Json(true);
    if (Take("False")) return Json(false);
    if (Take("None")) return Json();
    Take("u");  // Python 2's mark on text.
    return absl::StartsWith(rest_, "'") || absl::StartsWith(rest_, "\"") ? Text() : Number();
  }

  absl::StatusOr<Json> Items(Json items, const char* close, int depth) {
    for (bool more = true; !Take(close); more = Take(",")) {
      if (!more) return Unexpected();
      FERRY_ASSIGN_OR_RETURN(Json item, Value(depth + 1));
      if (items.is_array()) {
        items.push_back(std::move(item));
        continue;
      }
      if (!item.is_string() || !Take(":")) return Unexpected();
      FERRY_ASSIGN_OR_RETURN(items[item.get<std::string>()], Value(depth + 1));
    }
    return items;
  }

  absl::StatusOr<Json> Text() {
    size_t end = 1;
    while (end < rest_.size() && rest_[end] != rest_[0]) end += rest_[end] == '\\' ? 2 : 1;
    if (end >= rest_.size()) return Invalid("a string is not closed");
    Json text = std::string(rest_.substr(1, end - 1));
    rest_.remove_prefix(end + 1);
    return text;
  }

  absl::StatusOr<Json> Number() {
    const size_t digits = std::min(rest_.find_first_not_of("0123456789"), rest_.size());
    uint64_t number = 0;
    if (!absl::SimpleAtoi(rest_.substr(0, digits), &number)) return Unexpected();
    rest_.remove_prefix(digits);
    Take("L");  // Python 2's mark on a long.
    return Json(number);
  }

  bool Take(const char* token) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::ConsumePrefix(&rest_, token);
  }

  absl::Status Unexpected() const {
    if (rest_.empty()) return Invalid("it ends too early");
    return Invalid("unexpected ", Quoted(Std(absl::StripAsciiWhitespace(rest_.substr(0, 20)))));
  }

  absl::string_view rest_;
};

}  // namespace

absl::StatusOr<Json> ParsePythonLiteral(std::string_view text) { return Parser(text).Whole(); }

}  // namespace tensorferry
