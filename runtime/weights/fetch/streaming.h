#pragma once

#include <condition_variable>
#include <deque>
#include <optional>
#include <string>

#include "base/mutex.h"
#include "runtime/weights/fetch/read_task.h"

namespace tensorferry {

// Reads every tensor of one version in order, some way ahead of the caller who takes them. It stays
// attached to the publishers until the caller has the last.
class Streaming : public ReadTask {
 public:
  using Item = std::pair<std::string, Tensor>;

  // `timeout` is for each part.
  Streaming(MemberContext member, ReadRequest request, uint64_t buffer_size, absl::Duration timeout)
      : ReadTask("stream", std::move(member), std::move(request)),
        buffer_size_(buffer_size),
        timeout_(timeout) {}

  // Any thread may call these, once the task has been started.

  // Waits until it holds the version. info() is valid from then on.
  absl::Status AwaitOpen(const std::stop_token& cancel);
  const VersionInfo& info() const { return info_; }
  // Nothing at the end. The limit ends only this wait.
  absl::StatusOr<std::optional<Item>> Next(const WaitLimit& wait_limit);
  // Ends the task, and frees what was not taken.
  void Close();

 private:
  absl::Status Read(Sources& sources, const WaitLimit& wait_limit) override;
  void OnEnd(const absl::Status& status) override;
  absl::Status ReadPart(Sources& sources, std::vector<Target> part, const std::stop_token& cancel);
  // Waits until the buffer is empty or has room for `size` more bytes. False if it is cancelled.
  bool AwaitRoom(uint64_t size, const std::stop_token& cancel);

  const uint64_t buffer_size_;
  const absl::Duration timeout_;
  VersionInfo info_;

  Mutex mutex_;
  std::condition_variable_any changed_;  // Unlike CondVar, it takes a stop token.
  std::deque<Item> buffer_ ABSL_GUARDED_BY(mutex_);
  uint64_t buffered_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t taken_ ABSL_GUARDED_BY(mutex_) = 0;
  bool open_ ABSL_GUARDED_BY(mutex_) = false;
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tensorferry
