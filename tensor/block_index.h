#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace tensorferry {

// An immutable list of block numbers, which all the tensors of one transfer share.
class BlockIndex {
 public:
  explicit BlockIndex(std::vector<int64_t> numbers) : numbers_(std::move(numbers)) {
    if (numbers_.empty()) return;
    lowest_ = highest_ = numbers_[0];
    for (size_t i = 1; i < numbers_.size(); ++i) {
      lowest_ = std::min(lowest_, numbers_[i]);
      highest_ = std::max(highest_, numbers_[i]);
      stretches_ += Follows(i) ? 0 : 1;
    }
  }

  const std::vector<int64_t>& numbers() const { return numbers_; }
  size_t size() const { return numbers_.size(); }
  int64_t lowest() const { return lowest_; }
  int64_t highest() const { return highest_; }
  // How many stretches of consecutive numbers the list has.
  size_t stretches() const { return stretches_; }

  // How many consecutive numbers begin at `position`, up to `max_count`.
  size_t StretchAt(size_t position, size_t max_count) const {
    size_t count = 1;
    while (count < max_count && position + count < size() && Follows(position + count)) ++count;
    return count;
  }

 private:
  bool Follows(size_t position) const {
    return static_cast<uint64_t>(numbers_[position]) - numbers_[position - 1] == 1;
  }

  std::vector<int64_t> numbers_;
  int64_t lowest_ = 0;
  int64_t highest_ = -1;
  size_t stretches_ = 1;
};

}  // namespace tensorferry
