#include "runtime/weights/publish/checksum_server.h"

#include "base/limits.h"

namespace tensorferry {

void ChecksumServer::Add(ProgressEngine& engine, Request request) {
  requests_.push_back(std::move(request));
  if (job_ == nullptr) StartNext(engine);
}

void ChecksumServer::Stop(ProgressEngine::Closure then) {
  job_.reset();
  requests_.clear();
  known_.clear();
  const auto reading = reading_.lock();
  reading != nullptr ? void(reading->emplace_back(std::move(then))) : then();
}

void ChecksumServer::StartNext(ProgressEngine& engine) {
  job_.reset();
  while (!requests_.empty() && requests_.front().call->over()) requests_.pop_front();
  if (requests_.empty()) return;
  if (known_.size() > kMaxTensorsInMessage) known_.clear();

  const Request& request = requests_.front();
  std::vector<ByteRange> unknown = request.pieces;
  for (size_t i = 0; i < request.keys.size(); ++i) {
    if (known_.contains(request.keys[i])) unknown[i].length = 0;
  }
  const auto answer = [this, &engine, &request](
                          const absl::StatusOr<std::vector<uint64_t>>& sums) REQUIRES_ENGINE {
    if (sums.ok()) {
      v1::Checksums checksums;
      for (size_t i = 0; i < sums->size(); ++i) {
        const uint64_t sum = (*sums)[i];
        checksums.add_of_pieces(
            request.keys.empty() ? sum : known_.try_emplace(request.keys[i], sum).first->second);
      }
      request.call->Answer(checksums.SerializeAsString());
    } else {
      request.call->Fail(sums.status());
    }
    StartNext(engine);
  };
  const auto on_reading = [this]() -> GpuCallback {
    auto reading = reading_.lock();
    if (reading == nullptr)
      reading_ = reading = std::make_shared<decltype(reading)::element_type>();
    return [reading](const absl::Status&) {};
  };
  job_ = ChecksumJob::Start(engine, request.bytes, std::move(unknown), request.sampled, on_reading,
                            answer);
}

}  // namespace tensorferry
