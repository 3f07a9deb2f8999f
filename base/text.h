// String helpers: parsing users' input, and making text safe to show.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace tensorferry {

// Debian builds Abseil with a string_view of its own, which does not convert to the standard's.
inline absl::string_view Absl(std::string_view text) { return {text.data(), text.size()}; }
inline std::string_view Std(absl::string_view text) { return {text.data(), text.size()}; }

bool IsUtf8(std::string_view text);

// The 64-bit form. It detects damage but not forgery. It is stored and sent, so it must not change.
uint64_t Fnv1aHash(std::string_view bytes);

// Compares in constant time.
bool SameSecret(std::string_view a, std::string_view b);

// "a, b, c", shortened if there are many.
std::string ListNames(const std::vector<std::string>& names);

// Adds to a list that is separated by semicolons. An empty remark adds nothing.
void AppendRemark(std::string& remarks, std::string_view remark);

// Escapes control characters and invalid UTF-8, so that the text cannot steer a terminal or forge a
// log line.
std::string Printable(std::string_view text);
// Printable, in double quotes, and shortened if it is long.
std::string Quoted(std::string_view text);

// "8", "64K", "1.5GiB": units are powers of 1024, in either case.
absl::StatusOr<uint64_t> ParseByteSize(std::string_view text);
// "8 B", "64 KiB", "1.5 GiB".
std::string FormatByteSize(uint64_t bytes);

}  // namespace tensorferry
