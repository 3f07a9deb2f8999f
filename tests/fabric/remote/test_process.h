#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/time/time.h"

#include "base/clock.h"
#include "perf/common/child_process.h"

namespace tensorferry {

// A process that a test steers, on this host or another. Dropping it kills it.
class TestProcess {
 public:
  struct Ending {
    // Such as "exited with status 1".
    std::string Describe() const;

    int status = 0;  // As from waitpid.
    std::string output;
  };

  virtual ~TestProcess() = default;

  // Writes a byte to its standard input.
  virtual void Poke() = 0;
  // Reads a byte from its standard output. False if it hung up or the time ran out.
  virtual bool AwaitPoke(absl::Duration limit) = 0;
  virtual void Raise(int signal) = 0;
  virtual bool AwaitFrozen(absl::Duration limit) = 0;
  // Closes its input, and kills it unless it exits within `limit`.
  virtual Ending Finish(absl::Duration limit) = 0;
};

class LocalProcess : public TestProcess {
 public:
  // Its waits end early once `give_up` is true.
  explicit LocalProcess(
      std::unique_ptr<ChildProcess> child, std::function<bool()> give_up = [] { return false; })
      : child_(std::move(child)), give_up_(std::move(give_up)) {}

  void Poke() override;
  bool AwaitPoke(absl::Duration limit) override;
  void Raise(int signal) override;
  bool AwaitFrozen(absl::Duration limit) override;
  Ending Finish(absl::Duration limit) override;

 private:
  bool AwaitOutput(Instant deadline) const;

  const std::unique_ptr<ChildProcess> child_;
  const std::function<bool()> give_up_;
};

}  // namespace tensorferry
