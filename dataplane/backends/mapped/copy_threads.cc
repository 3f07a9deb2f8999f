#include "dataplane/backends/mapped/copy_threads.h"

#include <pthread.h>

#include <algorithm>
#include <deque>
#include <thread>

#include "base/clock.h"
#include "base/exhaustion.h"
#include "base/usable_cores.h"

namespace tensorferry {
namespace {

// With the caller, as many as fill the memory channels of a socket.
constexpr int kMaxCopyThreads = 7;
// Fewer would be over before a thread had woken.
constexpr size_t kPiecesForThread = 4;
constexpr Nanos kCopyThreadIdle = std::chrono::seconds(1);

int CountCores() {
  static const int cores = UsableCores();
  return cores;
}

int ThreadsFor(uint64_t pieces) {
  return static_cast<int>(std::min<uint64_t>(pieces / kPiecesForThread, kMaxCopyThreads));
}

// One for the process, never destroyed.
class CopyThreads {
 public:
  void Share(const std::shared_ptr<MappedCopy>& copy) {
    const int wanted = std::min(CountCores() - 1, ThreadsFor(copy->pieces()));
    if (wanted == 0) return;
    const MutexLock lock(mutex_);
    copies_.push_back(copy);
    while (threads_ < wanted &&
           CatchExhaustion([this] { std::thread(&CopyThreads::Run, this).detach(); }).ok()) {
      ++threads_;
    }
    if (threads_ == 0) copies_.clear();
    for (int i = 0; i < wanted; ++i) has_copies_.NotifyOne();
  }

 private:
  void Run() {
    pthread_setname_np(pthread_self(), "ferry-copy");
    for (std::shared_ptr<MappedCopy> copy; (copy = Next());) {
      while (copy->CopyPiece()) {
      }
      Drop(std::exchange(copy, nullptr));
    }
  }

  // Null if this thread is to end.
  std::shared_ptr<MappedCopy> Next() {
    const MutexLock lock(mutex_);
    const auto has_one = [this]()
                             ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !copies_.empty(); };
    if (has_copies_.WaitUntil(mutex_, Now() + kCopyThreadIdle, has_one)) return copies_.front();
    --threads_;
    return nullptr;
  }

  void Drop(const std::shared_ptr<MappedCopy>& copy) {
    const MutexLock lock(mutex_);
    if (!copies_.empty() && copies_.front() == copy) copies_.pop_front();
  }

  Mutex mutex_;
  CondVar has_copies_;
  std::deque<std::shared_ptr<MappedCopy>> copies_ ABSL_GUARDED_BY(mutex_);
  int threads_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace

void ShareCopy(const std::shared_ptr<MappedCopy>& copy) {
  static auto* const threads = new CopyThreads;
  threads->Share(copy);
}

bool CopyTakesEveryCore(uint64_t size) {
  return ThreadsFor(size / kMappedPieceSize) + 1 >= CountCores();
}

}  // namespace tensorferry
