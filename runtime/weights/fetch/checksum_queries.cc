#include "runtime/weights/fetch/checksum_queries.h"

#include "base/text.h"

namespace tensorferry {

size_t ChecksumQueries::Add(const v1::Source& source, uint32_t shard, const Box& box,
                            bool sampled) {
  std::vector<Batch>& batches = batches_[{source.offer().id(), sampled}];
  if (batches.empty() || batches.back().queries.size() == kMaxPiecesInCall) {
    v1::ChecksumShards& asked =
        *batches.emplace_back(Batch{&source}).request.mutable_checksum_shards();
    *asked.mutable_pieces()->mutable_fetch() = sources_.AttachTo(source);
    asked.set_sampled(sampled);
  }
  AddPiece(*batches.back().request.mutable_checksum_shards()->mutable_pieces(), shard, box);
  batches.back().queries.push_back(results_.size());
  results_.emplace_back();
  return results_.size() - 1;
}

absl::Status ChecksumQueries::Run(const WaitLimit& wait_limit) {
  const auto take = [this](const Batch& batch, const PeerCall& call) {
    if (!call.status().ok()) return sources_.NoteFailure(*batch.source, call.status());
    v1::Checksums sums;
    if (!sums.ParseFromString(call.answer()) ||
        sums.of_pieces_size() != std::ssize(batch.queries)) {
      return sources_.NoteFailure(*batch.source,
                                  absl::DataLossError("its checksums are malformed"));
    }
    for (int i = 0; i < sums.of_pieces_size(); ++i) results_[batch.queries[i]] = sums.of_pieces(i);
  };
  CallWaiter calls(member_);
  for (const auto& [key, batches] : batches_) {
    for (const Batch& batch : batches) {
      calls.Add(std::make_shared<PeerCall>(member_.engine, batch.request.SerializeAsString(),
                                           "read from"),
                batch.source->member(), std::bind_front(take, std::cref(batch)));
    }
  }
  while (!calls.idle()) {
    if (!calls.Await(wait_limit))
      return wait_limit.GaveUp("checksums were still to come from " + ListNames(calls.Peers()));
  }
  return absl::OkStatus();
}

}  // namespace tensorferry
