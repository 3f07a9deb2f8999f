#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace tensorferry {

// Lets several threads use a caller's memory until it is taken back. A thread is inside for one
// short copy, or one system call that does not block, so closing never waits for the peer.
class MemoryGate {
  struct Leave {
    void operator()(MemoryGate* gate) const {
      if (gate->state_.fetch_sub(1) == (kClosed | 1)) gate->state_.notify_all();
    }
  };

 public:
  using Pass = std::unique_ptr<MemoryGate, Leave>;

  // Null once it has closed.
  Pass Enter() {
    Pass pass(this);
    return (state_.fetch_add(1) & kClosed) == 0 ? std::move(pass) : nullptr;
  }
  bool closed() const { return (state_.load() & kClosed) != 0; }
  // Returns once nobody is inside.
  void Close() {
    for (uint32_t seen = state_.fetch_or(kClosed) | kClosed; seen != kClosed; seen = state_.load())
      state_.wait(seen);
  }

 private:
  static constexpr uint32_t kClosed = uint32_t{1} << 31;

  std::atomic<uint32_t> state_ = 0;  // And how many are inside.
};

}  // namespace tensorferry
