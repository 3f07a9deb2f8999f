// The structures of a version: opaque bytes beside its tensors, at most one from each publisher.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "proto/directory.pb.h"

namespace tensorferry {

// Fixed once it is made, so that fetches, replicas and caches share it.
class Structures {
 public:
  Structures() = default;
  // They must differ from each other.
  explicit Structures(std::vector<std::string> list);

  const std::vector<std::string>& list() const;
  // 0 if there are none.
  uint64_t checksum() const { return checksum_; }
  // A serialised v1::Structures, which fits a call.
  std::string EncodeFrom(size_t first) const;

 private:
  std::shared_ptr<const std::vector<std::string>> list_;
  uint64_t checksum_ = 0;
};

// The checksum of the offer's manifest. Unlike its layout, it outlasts a change of structure.
inline uint64_t ManifestOf(const v1::Offer& offer) { return offer.layout() ^ offer.structures(); }

}  // namespace tensorferry
