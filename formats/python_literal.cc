#include "formats/python_literal.h"

#include <algorithm>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

using Kind = PythonValue::Kind;

constexpr int kMaxDepth = 200;  // As in Python.
constexpr int kMaxValues = 1'000'000;

// Whether all of `digits` are a number in that base.
bool ReadDigits(absl::string_view digits, int base, int64_t& number) {
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, number, base);
  return error == std::errc() && stop == end && number >= 0;
}

class LiteralParser {
 public:
  explicit LiteralParser(std::string_view text) : size_(text.size()), rest_(Absl(text)) {}

  absl::StatusOr<PythonValue> Whole() {
    FERRY_ASSIGN_OR_RETURN(PythonValue value, Value(0));
    SkipSpace();
    if (!rest_.empty()) return Unexpected();
    return value;
  }

 private:
  absl::StatusOr<PythonValue> Value(int depth) {
    if (depth > kMaxDepth) return Invalid("it is nested too deeply");
    if (++values_ > kMaxValues) return Invalid("it has more than ", kMaxValues, " values");
    if (Take("{")) return Items(Kind::kDict, "}", depth);
    if (Take("[")) return Items(Kind::kList, "]", depth);
    if (Take("(")) return Items(Kind::kTuple, ")", depth);
    if (Take("True")) return PythonValue{Kind::kBool, 1};
    if (Take("False")) return PythonValue{Kind::kBool, 0};
    if (Take("None") || Take("...")) return PythonValue{};
    return AtText() ? Text() : Number();
  }

  absl::StatusOr<PythonValue> Items(Kind kind, const char* close, int depth) {
    PythonValue value{kind};
    bool more = true;
    for (; !Take(close); more = Take(",")) {
      if (!more) return Unexpected();
      FERRY_ASSIGN_OR_RETURN(value.items.emplace_back(), Value(depth + 1));
      if (value.kind != Kind::kDict) continue;
      if (Take(":")) {
        FERRY_ASSIGN_OR_RETURN(value.items.emplace_back(), Value(depth + 1));
      } else if (value.items.size() == 1) {
        value.kind = Kind::kList;
      } else {
        return Unexpected();
      }
    }
    // Without a comma, parentheses make no tuple.
    if (kind == Kind::kTuple && value.items.size() == 1 && !more) return std::move(value.items[0]);
    return value;
  }

  bool AtText() {
    SkipSpace();
    const size_t quote = rest_.substr(0, 3).find_first_not_of("uUrRbB");
    return quote != absl::string_view::npos && (rest_[quote] == '\'' || rest_[quote] == '"');
  }

  // Strings that follow each other are one.
  absl::StatusOr<PythonValue> Text() {
    PythonValue value{Kind::kText};
    while (AtText()) {
      const std::string prefix = absl::AsciiStrToLower(Cut(rest_.find_first_of("'\"")));
      if (absl::StrContains(prefix, 'b')) value.kind = Kind::kOther;
      const absl::string_view quote =
          Cut(absl::StartsWith(rest_, std::string(3, rest_[0])) ? 3 : 1);
      while (!absl::ConsumePrefix(&rest_, quote)) {
        if (rest_.empty()) return Invalid("a string is not closed");
        if (rest_[0] != '\\') {
          absl::StrAppend(&value.text, Cut(1));
        } else if (absl::StrContains(prefix, 'r')) {
          absl::StrAppend(&value.text, Cut(2));
        } else {
          Escape(value.text);
        }
      }
    }
    return value;
  }

  void Escape(std::string& text) {
    rest_.remove_prefix(1);
    const size_t octal = rest_.substr(0, 3).find_first_not_of("01234567");
    int64_t code = 0;
    if (octal != 0) {
      ReadDigits(Cut(std::min<size_t>(octal, 3)), 8, code);
    } else {
      const char letter = Cut(1)[0];
      if (letter == '\n') return;
      const size_t control = absl::string_view("abtnvfr").find(letter);
      const size_t width = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
      if (control != absl::string_view::npos) {
        code = '\a' + static_cast<int64_t>(control);
      } else if (ReadDigits(rest_.substr(0, width), 16, code)) {
        Cut(width);
      } else {
        code = static_cast<uint8_t>(letter);
      }
    }
    text.push_back(static_cast<char>(std::min<int64_t>(code, 0x80)));
  }

  absl::StatusOr<PythonValue> Number() {
    const bool negative = !Take("+") && Take("-");
    SkipSpace();
    if (rest_.empty() || !(absl::ascii_isdigit(rest_[0]) || rest_[0] == '.')) return Unexpected();
    // With signs inside it, as 1e-3 and 1+2j have.
    std::string word =
        absl::AsciiStrToLower(Cut(rest_.find_first_not_of("0123456789abcdefABCDEFxXoOjJ_.+-")));
    std::erase(word, '_');
    Take("L");
    absl::string_view digits = word;
    const int base = absl::ConsumePrefix(&digits, "0x")   ? 16
                     : absl::ConsumePrefix(&digits, "0o") ? 8
                     : absl::ConsumePrefix(&digits, "0b") ? 2
                                                          : 10;
    int64_t number = 0;
    if (!ReadDigits(digits, base, number) || (negative && number != 0)) return PythonValue{};
    return PythonValue{Kind::kCount, number};
  }

  void SkipSpace() {
    do {
      rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    } while ((absl::StartsWith(rest_, "#") && !Cut(rest_.find_first_of("\r\n")).empty()) ||
             absl::ConsumePrefix(&rest_, "\\\n") || absl::ConsumePrefix(&rest_, "\\\r"));
  }

  bool Take(const char* token) {
    SkipSpace();
    return absl::ConsumePrefix(&rest_, token);
  }

  // Takes that many bytes, or all that are left.
  absl::string_view Cut(size_t count) {
    const absl::string_view start = rest_.substr(0, count);
    rest_.remove_prefix(start.size());
    return start;
  }

  absl::Status Unexpected() const {
    if (rest_.empty()) return Invalid("it ends too early");
    return Invalid("it is not a Python literal from its byte ", size_ - rest_.size(), " on");
  }

  const size_t size_;
  absl::string_view rest_;
  int values_ = 0;
};

}  // namespace

absl::StatusOr<PythonValue> ParsePythonLiteral(std::string_view text) {
  return LiteralParser(text).Whole();
}

}  // namespace tensorferry
