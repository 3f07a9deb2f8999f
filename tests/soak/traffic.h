// Endless transfers with one peer, which throw when a delivery guarantee is broken.
#pragma once

#include <deque>
#include <random>

#include "tensorferry/worker.h"
#include "tests/conformance/test_memory.h"
#include "tests/support/data.h"
#include "tests/support/matchers.h"

namespace tensorferry::soak {

// One key in one direction, with one transfer at a time.
class Flow {
 public:
  Flow(std::string peer, size_t size) : peer_(std::move(peer)), size_(size) {}
  virtual ~Flow() = default;

  // Looks at the transfer under way, and may begin the next.
  void Step(TestSession& session, std::mt19937_64& random);
  // Cancels and waits.
  void Finish();
  virtual void Cancel() = 0;
  // The worker has joined anew.
  virtual void Restart() = 0;
  virtual void CheckReturnedBuffers() const {}

  int64_t successes() const { return successes_; }
  int64_t failures() const { return failures_; }

 protected:
  // No fault lasts this long, so a transfer that times out has hung.
  static constexpr absl::Duration kTimeout = kLongWait;

  virtual void Begin(TestSession& session, std::mt19937_64& random) = 0;
  virtual bool done() const = 0;
  virtual absl::Status TakeResult() = 0;

  std::string key() const { return absl::StrCat(size_); }
  void Require(bool condition, const std::string& otherwise) const;

  const std::string peer_;
  const size_t size_;

 private:
  void End();

  bool busy_ = false;
  Instant began_;
  Instant next_try_;
  int64_t successes_ = 0;
  int64_t failures_ = 0;
};

// Travels as a message's metadata. The bytes are Pattern(size, epoch + number).
struct MessageLabel {
  uint64_t epoch = 0;  // Changes each time the sender joins.
  uint64_t number = 0;
  // The numbers of the last sends that succeeded, and that failed without arriving.
  uint64_t last_ok = 0;
  uint64_t last_undelivered = 0;
};

class SendFlow : public Flow {
 public:
  SendFlow(std::string peer, size_t size, Worker& worker)
      : Flow(std::move(peer), size), worker_(worker) {}
  void Cancel() override { sent_.Cancel(); }
  void Restart() override;

 private:
  void Begin(TestSession& session, std::mt19937_64& random) override;
  bool done() const override { return sent_.done(); }
  absl::Status TakeResult() override;

  Worker& worker_;
  MessageLabel label_;
  Tensor mapped_;  // Some sends are of a copy in this.
  Data source_;
  Data previous_source_;
  Future<void> sent_;
};

class ReceiveFlow : public Flow {
 public:
  ReceiveFlow(std::string peer, size_t size);
  void Cancel() override { received_.Cancel(); }
  void Restart() override { last_ = {}; }
  void CheckReturnedBuffers() const override;

 private:
  void Begin(TestSession& session, std::mt19937_64& random) override;
  bool done() const override { return received_.done(); }
  absl::Status TakeResult() override;
  void CheckMessage(const Message& message);
  // Puts the destination at the end of `returned`, and takes its first instead.
  void RotateDestination(std::deque<Data>& returned);

  MessageLabel last_;
  bool allocates_ = false;
  const Data blank_;
  Data destination_;
  // Buffers of finished receives. They are blanked, so that a late write shows.
  std::deque<Data> after_success_;
  std::deque<Data> after_failure_;
  Future<Message> received_;
};

}  // namespace tensorferry::soak
