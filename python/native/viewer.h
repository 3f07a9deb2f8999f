// Describes callers' tensors to the library, without copying them.
#pragma once

#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"

#include "python/native/libraries.h"
#include "python/native/storage.h"
#include "python/native/tensors.h"

namespace tensorferry::python {

// What a message is sent from or received into: a lone tensor, or a group.
struct ViewedValue {
  // Returns start(the view) or start(the group).
  template <typename Start>
  auto With(Start start) const {
    return is_group ? start(group) : start(lone.view);
  }

  HeldView lone;
  TensorGroup group;
  std::vector<MemoryOwner> owners;  // The group's.
  bool is_group = false;
};

// Views one call's tensors, and finds the stream that the call must wait for. A view holds its
// tensor's bytes until it is dropped, or until those holds are released. Use it with the GIL held.
class Viewer {
 public:
  struct Use {
    bool writes = false;  // They are destinations.
    bool blocks = false;  // The call is done with them when it returns.
    bool lasts = false;   // A view serves many transfers, so a copy cannot stand in for its tensor.
    bool follows = false;  // As `lasts`, and peers expect the tensor's current bytes.
  };

  Viewer(Anything stream, Use use);

  // Whether it is an array or tensor, and of no subclass. Most tensors are.
  static bool IsPlain(nb::handle value);

  // `name` is for the errors of its transfers.
  HeldView View(nb::handle tensor, std::string_view name = {});
  ViewDict ViewEach(nb::handle mapping);
  // For a tensor or a mapping of them.
  ViewedValue ViewValue(nb::handle value);

  Use& use() { return use_; }
  Holds& holds() { return holds_; }
  // The handle of the stream to wait for, or 0.
  uintptr_t stream() const;
  // Waits for our copies on that stream, since other libraries' later work may not wait.
  void AwaitCopies() const;

 private:
  using TakeView = absl::FunctionRef<void(nb::handle key, std::string_view name, HeldView)>;

  void ForEachView(nb::handle mapping, TakeView take);
  HeldView OfNumPy(const NumPy& numpy, nb::handle given, std::string_view name);
  HeldView OfTorch(const Torch& torch, nb::handle given, std::string_view name);
  // The slow way to find where a tensor is, which serves any and says what is wrong.
  TensorView AskTorch(const Torch& torch, nb::object& tensor);
  HeldView Protected(HeldView held, const Torch& torch, nb::handle tensor, Storage storage,
                     std::string_view name);
  // Raises one of these, unless a copy can stand in for the tensor.
  void CheckMayCopy(const char* as_destination, const char* as_source) const;
  nb::handle streams();

  Use use_;
  Holds holds_;
  nb::object streams_;  // A `Streams` of _tensors/streams.py, once one is needed.
};

}  // namespace tensorferry::python
