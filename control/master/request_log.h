#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "base/status.h"
#include "base/text.h"
#include "control/rpc/reply.h"
#include "proto/journal.pb.h"

namespace tensorferry {

// Deduplicates retried requests by their id. MasterCore owns it. It runs under the master's mutex.
class RequestLog {
 public:
  static constexpr size_t kWindow = 10'000;

  // Returns the reply with which to execute `request`. For a repeat it returns null, and `reply`
  // gets the first execution's answer when there is one.
  template <typename Request, typename Response>
  Reply<Response> Admit(const Request& request, const Reply<Response>& reply) {
    const uint64_t id = request.request_id();
    if (id == 0) return reply;
    const auto decode = [reply](const Answer& answer) {
      if (!answer.ok()) return reply(answer.status());
      Response response;
      response.ParseFromString(*answer) ? reply(response) : reply(Forgotten());
    };
    if (!Begin(id, FingerprintOf(request), decode)) return nullptr;
    return [this, id](const absl::StatusOr<Response>& response) {
      End(id, response.ok() ? Answer(response->SerializeAsString()) : response.status());
    };
  }

  // The row to store with a request's effect, so that a restarted master recognises a repeat.
  template <typename Request>
  static v1::StoredRequest Receipt(const Request& request,
                                   const std::optional<std::string>& response = "") {
    v1::StoredRequest receipt;
    receipt.set_id(request.request_id());
    receipt.set_fingerprint(FingerprintOf(request));
    if (response) receipt.set_response(*response);
    return receipt;
  }
  void Restore(const v1::StoredRequest& receipt);

 private:
  static constexpr size_t kMaxAnswerBytes = 16 << 20;
  using Answer = absl::StatusOr<std::string>;

  struct Entry {
    uint64_t fingerprint = 0;
    std::optional<Answer> answer;
    std::vector<Reply<std::string>> waiting;
  };

  template <typename Request>
  static uint64_t FingerprintOf(const Request& request) {
    return Fnv1aHash(absl::StrCat(request.GetTypeName(), request.SerializeAsString()));
  }
  static absl::Status Forgotten() {
    return absl::AbortedError("this request has been executed already, and its answer is not kept");
  }
  bool Begin(uint64_t id, uint64_t fingerprint, Reply<std::string> reply);
  void End(uint64_t id, const Answer& answer);

  absl::flat_hash_map<uint64_t, Entry> entries_;
  std::deque<uint64_t> answered_;  // Oldest first.
  size_t forgotten_ = 0;           // How many of those have lost their answers.
  size_t answer_bytes_ = 0;
};

}  // namespace tensorferry
