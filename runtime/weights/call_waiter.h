#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>

#include "runtime/calls/peer_call.h"
#include "runtime/weights/publish/publishing.h"

namespace tensorferry {

// Lets a thread of the library's own have calls under way, and sleep until one has ended. Whoever
// waits for the fetch drives the transports meanwhile.
class CallWaiter {
 public:
  using OnEnd = std::function<void(const PeerCall&)>;

  explicit CallWaiter(const MemberContext& member) : member_(member) {}
  ~CallWaiter() { Abandon(); }
  CallWaiter(const CallWaiter&) = delete;
  CallWaiter& operator=(const CallWaiter&) = delete;

  // The call has no deadline of its own. It begins with the next wait.
  void Add(std::shared_ptr<PeerCall> call, std::string peer, OnEnd on_end);
  bool idle() const { return entries_.empty(); }
  std::vector<std::string> Peers() const;
  // Waits until calls have ended, and runs their `on_end`. False if wait_limit ran out first.
  bool Await(const WaitLimit& wait_limit);
  // Cancels the rest, and returns once their buffers are free.
  void Abandon();

 private:
  struct Entry {
    std::shared_ptr<PeerCall> call;
    std::string peer;
    OnEnd on_end;
    bool begun = false;
  };

  struct Wakeup {
    std::mutex mutex;
    std::condition_variable_any changed;
    bool pending = false;
  };

  void BeginNew();
  // Whether it rang.
  bool Sleep(const WaitLimit& wait_limit);

  const MemberContext& member_;
  const std::shared_ptr<Wakeup> wakeup_ = std::make_shared<Wakeup>();
  std::list<Entry> entries_;
};

}  // namespace tensorferry
