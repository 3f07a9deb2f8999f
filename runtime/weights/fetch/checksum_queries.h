#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/weights/fetch/sources.h"

namespace tensorferry {

// Asks a fetch's sources for the checksums of pieces of their shards, all at once.
class ChecksumQueries {
 public:
  ChecksumQueries(const MemberContext& member, Sources& sources)
      : member_(member), sources_(sources) {}

  // Returns the query's number. `source` must last until Run returns.
  size_t Add(const v1::Source& source, uint32_t shard, const Box& box, bool sampled);
  // A source that fails is ruled out, and its queries have no result.
  absl::Status Run(const WaitLimit& wait_limit);
  const std::optional<uint64_t>& result(size_t query) const { return results_[query]; }

 private:
  struct Batch {
    const v1::Source* source;
    v1::PeerRequest request = {};
    std::vector<size_t> queries = {};
  };

  const MemberContext& member_;
  Sources& sources_;
  std::map<std::pair<uint64_t, bool>, std::vector<Batch>> batches_;  // By offer and `sampled`.
  std::vector<std::optional<uint64_t>> results_;
};

}  // namespace tensorferry
