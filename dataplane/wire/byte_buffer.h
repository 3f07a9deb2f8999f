#pragma once

#include <algorithm>
#include <memory>

#include "tensor/strided.h"

namespace tensorferry {

// Like a vector of bytes, but growing it does not write zeros first.
class ByteBuffer {
 public:
  size_t size() const { return size_; }
  size_t capacity() const { return capacity_; }
  bool empty() const { return size_ == 0; }
  MutableBytes bytes() const { return {data_.get(), size_}; }
  void clear() { size_ = 0; }

  // The added bytes.
  MutableBytes Extend(size_t count) {
    if (count > capacity_ - size_) Grow(count);
    size_ += count;
    return bytes().last(count);
  }

  void Append(Bytes more) { std::copy(more.begin(), more.end(), Extend(more.size()).begin()); }

 private:
  [[gnu::cold, gnu::noinline]] void Grow(size_t count) {
    capacity_ = std::max(size_ + count, 2 * capacity_);
    auto grown = std::make_unique_for_overwrite<std::byte[]>(capacity_);
    std::copy_n(data_.get(), size_, grown.get());
    data_ = std::move(grown);
  }

  std::unique_ptr<std::byte[]> data_;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

}  // namespace tensorferry
