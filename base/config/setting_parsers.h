// Parsers for the values of flags and TENSORFERRY_* variables.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"

#include "base/device_name.h"
#include "base/net/network.h"
#include "base/status.h"
#include "base/text.h"

namespace tensorferry {

inline absl::StatusOr<absl::Duration> ParseSeconds(const std::string& text) {
  double seconds = 0;
  absl::Duration span;
  if (absl::SimpleAtod(text, &seconds)) {
    span = seconds > 0 ? absl::Seconds(seconds) : absl::ZeroDuration();
  } else {
    absl::ParseDuration(text, &span);
  }
  if (span > absl::ZeroDuration()) return span;
  return Invalid(Quoted(text), " is not a time above zero, such as 30, 0.5, 2m or inf");
}

// A parser that checks the text with `parse`, and returns the text unchanged.
template <typename Parse>
auto AsWritten(Parse parse) {
  return [parse](const std::string& text) -> absl::StatusOr<std::string> {
    FERRY_RETURN_IF_ERROR(parse(text).status());
    return text;
  };
}

template <typename Item, typename Parse>
auto ListOf(Parse parse) {
  return [parse](const std::string& text) -> absl::StatusOr<std::vector<Item>> {
    std::vector<Item> items;
    for (absl::string_view part : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
      FERRY_ASSIGN_OR_RETURN(items.emplace_back(),
                             parse(std::string(absl::StripAsciiWhitespace(part))));
    }
    if (items.empty()) return Invalid("the list is empty");
    return items;
  };
}

inline absl::StatusOr<std::string> AnyText(const std::string& text) { return text; }

inline absl::StatusOr<std::vector<std::string>> ParseTexts(const std::string& text) {
  return ListOf<std::string>(AnyText)(text);
}

// Refuses empty text, so that an unset shell variable cannot turn a protection off.
inline absl::StatusOr<std::string> SomeText(const std::string& text) {
  if (text.empty()) return Invalid("it is empty");
  return text;
}

inline absl::StatusOr<HostPort> ParseAddress(const std::string& text) {
  return HostPort::Parse(text, 0);
}

inline absl::StatusOr<WorkerName> ParsePeer(const std::string& text) {
  FERRY_ASSIGN_OR_RETURN(const DeviceName name, DeviceName::Parse(text));
  return name.worker();
}

inline auto NumberIn(int min, int max) {
  return [min, max](const std::string& text) -> absl::StatusOr<int> {
    int number = 0;
    if (absl::SimpleAtoi(text, &number) && number >= min && number <= max) return number;
    return Invalid(Quoted(text), " is not a whole number from ", min, " to ", max);
  };
}

inline absl::StatusOr<int64_t> ParseWhole(const std::string& text) {
  int64_t number = 0;
  if (absl::SimpleAtoi(text, &number)) return number;
  return Invalid(Quoted(text), " is not a whole number");
}

inline absl::StatusOr<int64_t> ParseCount(const std::string& text) {
  int64_t count = 0;
  if (absl::SimpleAtoi(text, &count) && count > 0) return count;
  return Invalid(Quoted(text), " is not a whole number from 1 up");
}

inline absl::StatusOr<std::vector<int>> ParseGpus(const std::string& text) {
  if (absl::AsciiStrToLower(text) == "none") return std::vector<int>();
  return ListOf<int>(NumberIn(0, 1023))(text);
}

inline absl::StatusOr<bool> ParseSwitch(const std::string& text) {
  const std::string word = absl::AsciiStrToLower(text);
  if (word == "on" || word == "enable") return true;
  if (word == "off" || word == "disable") return false;
  if (bool on = false; absl::SimpleAtob(word, &on)) return on;
  return Invalid(Quoted(text), " is neither on nor off; write 1 or 0");
}

}  // namespace tensorferry
