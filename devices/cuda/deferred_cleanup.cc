#include "devices/cuda/deferred_cleanup.h"

#include <pthread.h>

#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "base/log.h"
#include "base/resources.h"

namespace tensorferry {
namespace {

using Chores = std::list<std::function<bool()>>;

// Its thread exists only while there are chores.
class Janitor {
 public:
  void Add(std::function<bool()> chore) {
    const std::lock_guard lock(mutex_);
    added_.push_back(std::move(chore));
    if (running_) return;
    const absl::Status status =
        CatchExhaustion([this] { std::thread([this] { Run(); }).detach(); });
    running_ = status.ok();  // If not, the next chore tries again, and this one waits for that.
    if (!running_ && added_.size() == 1) {
      Log(LogLevel::kWarning, "GPU memory will be freed late: ", status.message());
    }
  }

 private:
  void Run() {
    pthread_setname_np(pthread_self(), "ferry-janitor");
    for (Chores chores; TakeAdded(chores);) {
      chores.remove_if([](const auto& chore) { return chore(); });
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }

  bool TakeAdded(Chores& chores) {
    const std::lock_guard lock(mutex_);
    chores.splice(chores.end(), added_);
    return running_ = !chores.empty();
  }

  std::mutex mutex_;
  Chores added_;
  bool running_ = false;
};

}  // namespace

void GiveToJanitor(std::function<bool()> chore) {
  static auto* const janitor = new Janitor;
  janitor->Add(std::move(chore));
}

}  // namespace tensorferry
