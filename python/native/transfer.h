#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <memory>

#include "python/native/calls.h"
#include "tensorferry/future.h"

namespace tensorferry::python {

// A future of any kind, with the Python objects whose memory it uses.
class Transfer {
 public:
  // Once it is done, convert(future, views) makes Python's result or raises.
  template <typename T, typename Convert>
  Transfer(nb::object views, Future<T> future, Convert convert)
      : views_(std::move(views)),
        future_(std::make_unique<Typed<T, Convert>>(std::move(future), convert)) {}
  Transfer(nb::object views, Future<void> future)
      : Transfer(std::move(views), std::move(future), [](const Future<void>& done, nb::handle) {
          Check(done.Wait());
          return nb::none();
        }) {}

  bool done() const { return future_->done(); }
  void Cancel() const { future_->Cancel(); }
  // Here the garbage collector cannot see it, and so never finalises it along with the future.
  void Hold(nb::object session) { session_ = std::move(session); }
  void Announce(uint64_t token) const;
  // Raises the error of a call that was refused for its arguments.
  void CheckArguments() const;
  // It must be of that type.
  template <typename T>
  const Future<T>& future() const {
    return dynamic_cast<const Of<T>&>(*future_).future;
  }
  // Whether it is done. Raises what a signal handler raises.
  bool Wait(double seconds) const;
  // It must be done.
  nb::object Result();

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
  struct Of : AnyFuture {
    explicit Of(Future<T> future) : future(std::move(future)) {}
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

    Future<T> future;
  };

  template <typename T, typename Convert>
  struct Typed : Of<T> {
    Typed(Future<T> future, Convert convert) : Of<T>(std::move(future)), convert(convert) {}
    nb::object Result(nb::handle views) const override { return convert(this->future, views); }

    Convert convert;
  };

  nb::object views_;  // Declared first, so that they outlive the future.
  nb::object session_;
  std::unique_ptr<AnyFuture> future_;
};

void BindTransfer(nb::module_& module);

}  // namespace tensorferry::python
