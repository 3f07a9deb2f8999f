#include "runtime/weights/structures.h"

#include <algorithm>
#include <span>

#include "absl/strings/str_cat.h"

#include "base/limits.h"
#include "proto/peer.pb.h"
#include "tensor/checksum.h"

namespace tensorferry {

Structures::Structures(std::vector<std::string> list) {
  if (list.empty()) return;
  for (const std::string& structure : list) {
    const std::string size = absl::StrCat(structure.size(), ":");
    checksum_ = Crc64(std::as_bytes(std::span(size)), checksum_);
    checksum_ = Crc64(std::as_bytes(std::span(structure)), checksum_);
  }
  checksum_ = std::max<uint64_t>(checksum_, 1);
  list_ = std::make_shared<const std::vector<std::string>>(std::move(list));
}

const std::vector<std::string>& Structures::list() const {
  static const auto* const none = new std::vector<std::string>;
  return list_ != nullptr ? *list_ : *none;
}

std::string Structures::EncodeFrom(size_t first) const {
  v1::Structures answer;
  answer.set_count(list().size());
  size_t size = 0;
  for (size_t i = first; i < list().size(); ++i) {
    size += list()[i].size();
    if (size > kMaxStructureSize) break;
    answer.add_next(list()[i]);
  }
  return answer.SerializeAsString();
}

}  // namespace tensorferry
