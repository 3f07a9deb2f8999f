#pragma once

#include <functional>
#include <memory>

#include "python/native/calls.h"
#include "python/native/storage.h"
#include "tensorferry/future.h"

namespace tensorferry::python {

// A Future of any result type, together with the Python objects whose memory it uses. Python owns
// it, and calls it from any thread that holds the GIL.
class Transfer {
 public:
  // Makes the result from a future that is done, or raises.
  template <typename T>
  using Convert = std::type_identity_t<nb::object (*)(const Future<T>&, nb::handle views)>;

  template <typename T>
  Transfer(nb::object views, Future<T> future, Convert<T> convert)
      : views_(std::move(views)),
        future_(std::make_unique<FutureOf<T>>(std::move(future), convert)) {}
  Transfer(nb::object views, Future<void> future)
      : Transfer(std::move(views), std::move(future), [](const Future<void>& done, nb::handle) {
          Check(done.Wait());
          return nb::object(nb::none());
        }) {}

  // What turns its result into the value that Python's caller gets. Each is optional.
  struct Ending {
    nb::object then;     // Called first, to complete a transfer that is OK.
    nb::object convert;  // Takes the result and any `out`, and returns the value.
    nb::object out;      // The value, if there is no `convert`.
  };

  void SetEnding(Ending ending) { ending_ = std::move(ending); }
  // Marks it as a receive of this _core.Session, which can be taken back.
  void SetReceiver(nb::object session) { receiver_ = std::move(session); }
  // Readies it for a tensorferry.Future, or raises the error of a call that was refused for its
  // arguments. It keeps `session` alive, and releases `holds` once it is seen to be done.
  void Detach(nb::object session, Holds holds);

  // Whether it has ended. Its tensors are then free.
  bool Done();
  void Cancel() const { future_->Cancel(); }
  // Whether it has ended well. This does not count as seeing its value.
  bool Ok() const { return future_->Wait(absl::ZeroDuration()).ok(); }
  // Calls PostDone(token) once the transfer is done.
  void PostWhenDone(uint64_t token) const;
  // Whether it is done. Raises what a signal handler raises.
  bool Wait(double seconds);
  // Waits, and returns the value or raises the error, as often as asked.
  nb::any Value();
  // The same for a blocking call, whose buffers are free however the wait ends.
  nb::any Finish();
  // Returns the result or raises the error, releases the views, and calls `then`. The transfer must
  // be done.
  nb::object Conclude();
  // Cancels it. A receive whose value nobody has seen leaves its message for the next.
  void TakeBack();

  bool seen() const { return seen_; }
  // Whether it is of any use if nobody looks at its value.
  bool is_wanted() const { return !receiver_.is_valid() || ending_.out.is_valid(); }

  // For Python's garbage collector.
  int Traverse(visitproc visit, void* arg) const;
  void Clear();

 private:
  struct AnyFuture {
    virtual ~AnyFuture() = default;
    virtual bool done() const = 0;
    virtual void Cancel() const = 0;
    virtual void OnDone(std::function<void()> callback) const = 0;
    virtual absl::Status Wait(absl::Duration timeout) const = 0;
    virtual nb::object Result(nb::handle views) const = 0;
  };

  template <typename T>
  struct FutureOf : AnyFuture {
    FutureOf(Future<T> future, Convert<T> convert) : future(std::move(future)), convert(convert) {}
    bool done() const override { return future.done(); }
    void Cancel() const override { future.Cancel(); }
    void OnDone(std::function<void()> callback) const override {
      future.OnDone(std::move(callback));
    }
    absl::Status Wait(absl::Duration timeout) const override {
      if constexpr (std::is_void_v<T>) {
        return future.Wait(timeout);
      } else {
        return future.Wait(timeout).status();
      }
    }

    nb::object Result(nb::handle views) const override { return convert(future, views); }
    Future<T> future;
    Convert<T> convert;
  };

  class Turn;

  void CompleteReceive();
  void Unreceive() const;

  nb::object views_;  // Declared first, so that they outlive the future.
  Holds holds_;
  // The garbage collector cannot see this reference. Otherwise a cycle could finalise the session
  // along with a dropped future.
  nb::object session_;
  nb::object receiver_;
  Ending ending_;
  nb::object value_;
  bool seen_ = false;
  bool given_back_ = false;
  bool tried_then_ = false;  // By CompleteReceive.
  bool completed_ = false;   // And it succeeded.
  bool in_turn_ = false;
  std::unique_ptr<AnyFuture> future_;
};

}  // namespace tensorferry::python
