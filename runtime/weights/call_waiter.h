#pragma once

#include <condition_variable>
#include <list>
#include <memory>

#include "base/mutex.h"
#include "runtime/weights/member_context.h"

namespace tensorferry {

// Lets one blocking thread keep several calls in flight and sleep until some end. That thread owns
// it. It never polls: whoever waits for the fetch, or the progress thread, does.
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
  // Those of the calls that have not ended, as text.
  std::string ListPeers() const;
  // Waits until calls have ended, and runs their `on_end`. False if the limit came first.
  bool Await(const WaitLimit& wait_limit);
  // Awaits every call. If the limit comes first, the error names the peers between the two texts.
  absl::Status AwaitAll(const WaitLimit& wait_limit, const char* before, const char* after);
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
    Mutex mutex;
    std::condition_variable_any changed;  // Unlike CondVar, it takes a stop token.
    bool pending ABSL_GUARDED_BY(mutex) = false;
  };

  void BeginNew();
  // Returns whether a call ended within the limit.
  bool Sleep(const WaitLimit& wait_limit);

  const MemberContext& member_;
  const std::shared_ptr<Wakeup> wakeup_ = std::make_shared<Wakeup>();
  std::list<Entry> entries_;
};

}  // namespace tensorferry
