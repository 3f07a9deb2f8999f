#pragma once

#include <functional>
#include <memory>

#include "python/native/calls.h"
#include "tensorferry/future.h"

namespace tensorferry::python {

// A Future of any result type, together with the Python objects whose memory it uses. Python owns
// it, and calls it from any thread that holds the GIL.
class Transfer {
 public:
  // Makes Python's result from a future that is done, or raises.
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

  bool done() const { return future_->done(); }
  void Cancel() const { future_->Cancel(); }
  // Keeps the session alive where Python's garbage collector cannot see the reference. Otherwise a
  // cycle could finalise the session along with a dropped future.
  void KeepAlive(nb::object session) { session_ = std::move(session); }
  // Calls PostDone(token) once the transfer is done.
  void PostWhenDone(uint64_t token) const;
  // Raises the error of a call that was refused for its arguments.
  void CheckArguments() const;
  // T must be the type that it was made with.
  template <typename T>
  const Future<T>& future() const {
    return dynamic_cast<const FutureOf<T>&>(*future_).future;
  }
  // Whether it is done. Raises what a signal handler raises.
  bool Wait(double seconds) const;
  // Returns the result or raises the error, and releases the views. The transfer must be done.
  nb::any Result();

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

  nb::object views_;  // Declared first, so that they outlive the future.
  nb::object session_;
  std::unique_ptr<AnyFuture> future_;
};

}  // namespace tensorferry::python
