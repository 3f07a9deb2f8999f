#include "dataplane/transfer/run_grant.h"

#include <cstring>

#include "dataplane/wire/frame.h"

namespace tensorferry {

// The number of runs, the runs, and then each key after its size.
void RunGrant::AppendTo(ByteBuffer& out) const {
  const auto append_counted = [&out](const auto& items) {
    const auto count = static_cast<uint32_t>(items.size());
    out.Append(std::as_bytes(std::span(&count, 1)));
    out.Append(std::as_bytes(std::span(items)));
  };
  append_counted(runs);
  for (const std::string_view key : keys) append_counted(key);
}

std::optional<RunGrant> RunGrant::Parse(const RemoteBytes& from) {
  FrameReader fields(from.description);
  const Bytes runs = fields.Take(fields.Get<uint32_t>() * sizeof(Run));
  if (runs.empty()) return std::nullopt;
  RunGrant grant{std::vector<Run>(runs.size() / sizeof(Run)), {}};
  std::memcpy(grant.runs.data(), runs.data(), runs.size());
  while (fields.ok() && !fields.rest().empty()) grant.keys.push_back(fields.GetText());
  uint64_t size = 0;
  for (const Run& run : grant.runs) {
    if (run.size == 0 || run.key >= grant.keys.size()) return std::nullopt;
    size += run.size;
  }
  if (!fields.ok() || size != from.size) return std::nullopt;
  return grant;
}

}  // namespace tensorferry
