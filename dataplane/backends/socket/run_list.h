#pragma once

#include <sys/socket.h>
#include <sys/uio.h>

#include <span>
#include <vector>

#include "dataplane/wire/payload.h"

namespace tensorferry {

// Runs of host memory for one system call.
class RunList {
 public:
  // The kernel takes longer for a shorter run than we take to copy it.
  static constexpr size_t kShortestRun = 1024;

  void Clear() {
    runs_.clear();
    size_ = 0;
  }

  // Adds that range of the payload, and returns whether all of it fitted. It stops early among runs
  // that are too short.
  bool Add(const Payload& payload, uint64_t offset, uint64_t size) {
    while (size > 0) {
      if (runs_.size() == kMaxRuns || too_short()) return false;
      const MutableBytes run = payload.RunAt(offset);
      const size_t length = std::min<uint64_t>(run.size(), size);
      runs_.push_back({run.data(), length});
      size_ += length;
      offset += length;
      size -= length;
    }
    return true;
  }

  size_t size() const { return size_; }
  size_t mean_run() const { return size_ / runs_.size(); }
  bool too_short() const { return runs_.size() >= kRunsToJudge && mean_run() < kShortestRun; }
  std::span<const iovec> runs() const { return runs_; }
  msghdr AsMessage() {
    msghdr message{};
    message.msg_iov = runs_.data();
    message.msg_iovlen = runs_.size();
    return message;
  }

 private:
  static constexpr size_t kMaxRuns = 256;
  static constexpr size_t kRunsToJudge = 16;

  std::vector<iovec> runs_;
  size_t size_ = 0;
};

}  // namespace tensorferry
