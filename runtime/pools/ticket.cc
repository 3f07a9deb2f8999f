#include "runtime/pools/ticket.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

#include "base/status.h"
#include "base/system.h"
#include "base/text.h"

namespace tensorferry {
namespace {

constexpr size_t kFieldDigits = 16;
constexpr size_t kMaxTicketSize = 3 * kFieldDigits + 2;

absl::Duration Micros(uint64_t count) {
  return absl::Microseconds(static_cast<int64_t>(std::min<uint64_t>(count, INT64_MAX)));
}

// Empty if the text is not such numbers with dashes between them.
std::vector<uint64_t> FieldsOf(absl::string_view text) {
  if (text.size() > kMaxTicketSize) return {};
  std::vector<uint64_t> fields;
  for (const absl::string_view field : absl::StrSplit(text, '-')) {
    if (field.size() != kFieldDigits || !absl::SimpleHexAtoi(field, &fields.emplace_back()))
      return {};
  }
  return fields;
}

}  // namespace

absl::StatusOr<Ticket> Ticket::MakeInAdvance(absl::Duration ttl, absl::Time now) {
  if (ttl <= absl::ZeroDuration()) return Invalid("ttl must be above 0");
  return Ticket{static_cast<uint64_t>(absl::ToUnixMicros(now)),
                static_cast<uint64_t>(std::max<int64_t>(absl::ToInt64Microseconds(ttl), 1)),
                RandomId()};
}

absl::StatusOr<Ticket> Ticket::Parse(std::string_view text, uint64_t pool_id) {
  const std::vector<uint64_t> fields = FieldsOf(absl::StripAsciiWhitespace(Absl(text)));
  if (fields.size() == 3 && fields[1] != 0 && fields[2] != 0)
    return Ticket{.made_us = fields[0], .ttl_us = fields[1], .id = fields[2]};
  if (fields.size() != 2 || fields[1] == 0)
    return Invalid(Quoted(text), " is not a lease's ticket");
  if (fields[0] == pool_id) return Ticket{.id = fields[1]};
  return absl::AbortedError(
      "the ticket is of another pool, so it or this handle is stale: was the owner replaced?");
}

// The id comes last, since a status tells leases apart by their tickets' last digits.
std::string Ticket::ToText(uint64_t pool_id) const {
  return in_advance() ? absl::StrFormat("%016x-%016x-%016x", made_us, ttl_us, id)
                      : absl::StrFormat("%016x-%016x", pool_id, id);
}

v1::LeaseName Ticket::ToName(uint64_t pool_id) const {
  v1::LeaseName name;
  name.set_pool_id(pool_id);
  name.set_lease_id(id);
  name.set_made_us(made_us);
  name.set_ttl_us(ttl_us);
  return name;
}

absl::Time Ticket::made() const { return absl::UnixEpoch() + Micros(made_us); }

absl::Time Ticket::expiry() const { return made() + Micros(ttl_us); }

}  // namespace tensorferry
