#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "dataplane/link/send_channel.h"

namespace tensorferry {

// The chunks of one link whose memory is still in use: the one that the connection is sending, and
// the read grants that the peer has not finished. The Link owns it. Used under the engine lock.
class LentChunks {
 public:
  struct Lent {
    std::shared_ptr<SendChannel> channel;
    OutgoingMessage* source;  // Null if the chunk is a copy that needs no confirmation.
    MemoryOwner memory;
    uint64_t granted;  // In bytes; 0 unless the chunk is a read grant.
    bool mapped = false;
    SpinPause pause = {};
  };

  bool has_grants() const { return !grants_.empty(); }
  bool IsMapped(uint64_t grant) const {
    const auto found = grants_.find(grant);
    return found != grants_.end() && found->second.mapped;
  }
  // Under a locked-memory limit, each grant may register a region of its own at both ends.
  bool MayGrant(bool memory_is_limited) const {
    return grants_.size() < (memory_is_limited ? kMaxGrantsUnderLimit : kMaxGrants) &&
           granted_bytes_ < kMaxGrantedBytes;
  }

  void set_next_grant(uint64_t number) { next_grant_ = number; }
  // For a chunk that was just given to the connection.
  void Add(Lent lent, bool still_sending) REQUIRES_ENGINE {
    granted_bytes_ += WeightOf(lent);
    if (lent.granted > 0) {
      // The grant's own bytes may be in its memory, and the grant may be revoked first.
      if (still_sending) sending_ = Lent{nullptr, nullptr, lent.memory, 0};
      grants_.emplace(next_grant_++, std::move(lent));
    } else if (still_sending) {
      sending_ = std::move(lent);
    } else {
      Return(lent);
    }
  }
  void OnSendDone() REQUIRES_ENGINE {
    if (const std::optional<Lent> lent = std::exchange(sending_, std::nullopt)) Return(*lent);
  }
  // False if there is no such grant.
  bool OnGrantDone(uint64_t number) REQUIRES_ENGINE {
    const auto grant = grants_.extract(number);
    if (grant) Return(grant.mapped());
    return !grant.empty();
  }
  // The connection has closed. The peer may still read what was granted, but will never be told
  // that what it read is good.
  void Revoke() REQUIRES_ENGINE {
    OnSendDone();
    for (const auto& [number, lent] : std::exchange(grants_, {})) Return(lent);
  }

 private:
  // Four of the largest grants, or enough small ones to cover a round trip.
  static constexpr uint64_t kMaxGrantedBytes = 32 << 20;
  static constexpr size_t kMaxGrants = 256;
  static constexpr size_t kMaxGrantsUnderLimit = 4;

  // A grant of mapped memory holds nothing but the caller's buffer, and its reader takes turns by
  // itself. A large grant over CUDA IPC must not keep the next one from following it.
  static uint64_t WeightOf(const Lent& lent) {
    return lent.mapped ? 0 : std::min(lent.granted, kMaxGrantedBytes / 4);
  }
  void Return(const Lent& lent) REQUIRES_ENGINE {
    granted_bytes_ -= WeightOf(lent);
    if (lent.source != nullptr) lent.channel->OnChunkRead(*lent.source);
  }

  std::optional<Lent> sending_;
  std::map<uint64_t, Lent> grants_;
  uint64_t granted_bytes_ = 0;
  uint64_t next_grant_ = 0;
};

}  // namespace tensorferry
