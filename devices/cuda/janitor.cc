#include "devices/cuda/janitor.h"

#include <pthread.h>

#include <list>
#include <mutex>
#include <thread>
#include <utility>

namespace tensorferry {
namespace {

using Chores = std::list<std::function<bool()>>;

// Its thread exists only while there are chores.
class Janitor {
 public:
  void Add(std::function<bool()> chore) {
    const std::lock_guard lock(mutex_);
    added_.push_back(std::move(chore));
    if (!std::exchange(running_, true)) std::thread([this] { Run(); }).detach();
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
