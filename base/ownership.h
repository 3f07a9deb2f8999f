// Names for the two things that a type-erased pointer is used for.
#pragma once

#include <memory>
#include <utility>

#include "absl/functional/any_invocable.h"

namespace tensorferry {

// Keeps a block of memory alive, whoever allocated it. get() need not be the block's address.
using MemoryOwner = std::shared_ptr<void>;

// Runs an action once, when it is destroyed or reset. Unlike absl::Cleanup it can be empty and can
// be a member. `Tag` gives each kind of guard a type of its own:
//   using ReclaimGuard = Guard<struct ReclaimTag>;
template <typename Tag>
class [[nodiscard]] Guard {
 public:
  Guard() = default;
  explicit Guard(absl::AnyInvocable<void()> release) : release_(std::move(release)) {}
  Guard(Guard&& other) noexcept : release_(std::exchange(other.release_, nullptr)) {}
  Guard& operator=(Guard&& other) noexcept {
    Guard old(std::move(other));
    std::swap(release_, old.release_);
    return *this;
  }
  ~Guard() { Reset(); }

  void Reset() {
    if (release_) std::exchange(release_, nullptr)();
  }
  explicit operator bool() const { return release_ != nullptr; }

 private:
  absl::AnyInvocable<void()> release_;
};

}  // namespace tensorferry
