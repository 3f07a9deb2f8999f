// The last step of a receive into a dict or other container: its plain values.
#pragma once

#include <string>

#include "python/native/types.h"
#include "python/native/viewer.h"
#include "tensorferry/session.h"

namespace tensorferry::python {

// A Transfer's `then`. Python owns it.
class Filling {
 public:
  // That Transfer's views. They do not own the filling, whose `out` the garbage collector must see.
  struct Views {
    ViewedValue viewed;
    Filling* filling;
  };

  // `out` is a flat dict of tensors, or a `Destination` of _tensors/destination.py.
  Filling(nb::object out, nb::object session)
      : out_(std::move(out)), session_(std::move(session)) {}

  // The Transfer calls this first. Its future outlives any use of its `then`.
  void SetMessage(const Future<Message>& receive, std::string structure);
  // If `out` has no place for a value, it leaves the message for the next receive, and raises.
  void Fill() const;

  nb::handle out() const { return out_; }

 private:
  nb::object out_;
  nb::object session_;  // A _core.Session.
  const Future<Message>* receive_ = nullptr;
  std::string structure_;
};

void BindFilling(nb::module_& module);

}  // namespace tensorferry::python
