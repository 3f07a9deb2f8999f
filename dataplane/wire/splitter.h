#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#include "dataplane/wire/byte_buffer.h"

namespace tensorferry {

// Finds the items in a stream of bytes, copying only those that span two or more pieces of it. An
// item is a Header, which begins with the body's size as a uint32_t, and then that body.
template <typename Header, size_t kMaxBody>
class Splitter {
 public:
  // Calls `handle(header, body)`, which returns whether to go on. False if a body is too large, or
  // `handle` stopped it.
  template <typename Handler>
  bool Feed(Bytes piece, Handler handle) {
    while (!piece.empty()) {
      const bool in_place = partial_.empty() && WholeSize(piece) <= piece.size();
      const size_t missing =
          in_place ? WholeSize(piece) : WholeSize(partial_.bytes()) - partial_.size();
      Bytes item = piece.first(std::min(missing, piece.size()));
      piece = piece.subspan(item.size());
      if (!in_place) {
        partial_.Append(item);
        item = partial_.bytes();
      }
      if (WholeSize(item) > sizeof(Header) + kMaxBody) return false;
      if (item.size() < WholeSize(item)) continue;
      partial_.clear();
      Header header{};
      std::memcpy(&header, item.data(), sizeof(header));
      if (!handle(header, item.subspan(sizeof(header)))) return false;
    }
    return true;
  }

  // Not from a handler, whose body may be in that memory.
  void ReleaseMemory() {
    if (partial_.empty()) partial_ = {};
  }

 private:
  // As far as `start` tells: a header's size until the header is whole.
  static size_t WholeSize(Bytes start) {
    uint32_t body_size = 0;
    if (start.size() >= sizeof(Header)) std::memcpy(&body_size, start.data(), sizeof(body_size));
    return sizeof(Header) + body_size;
  }

  ByteBuffer partial_;
};

}  // namespace tensorferry
