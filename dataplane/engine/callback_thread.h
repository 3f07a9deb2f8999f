#pragma once

#include <functional>
#include <memory>

namespace tensorferry {

// The thread, "ferry-callback", on which one worker runs users' callbacks. It holds no lock of the
// library, so a callback may call anything, and a slow one delays only the callbacks behind it.
// The ProgressEngine owns it. Any thread may call it.
class CallbackThread {
 public:
  CallbackThread();
  ~CallbackThread() { Stop(); }
  CallbackThread(const CallbackThread&) = delete;
  CallbackThread& operator=(const CallbackThread&) = delete;

  // Whether the calling thread is the callback thread of any worker.
  static bool IsCurrent();
  // For another thread of ours that runs only users' callbacks, and so must not wait for the
  // worker.
  static void MarkCurrent();

  // Runs and then destroys `callback`, after those that were posted before it.
  void Post(std::function<void()> callback);
  // Lets the thread end once its queue is empty, and waits for that unless called from a callback.
  // A later Post still works: it starts the thread again for as long as it has work.
  void Stop();

 private:
  struct Queue;
  static void Run(const std::shared_ptr<Queue>& queue);

  // The thread shares it, because a callback may destroy this object.
  const std::shared_ptr<Queue> queue_;
};

}  // namespace tensorferry
