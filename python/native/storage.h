// PyTorch's storage, which can free or move a tensor's bytes while a view of them is in use. Use
// and destroy all of this with the GIL held.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "python/native/libraries.h"
#include "python/native/tensors.h"

namespace tensorferry::python {

// A tensor's storage, as it is now.
struct Storage {
  explicit Storage(nb::handle tensor);

  nb::object object;
  uintptr_t identity;  // The address of PyTorch's C++ object.
  uintptr_t address;
  size_t size;
};

class SwappedStorage;

// Keeps a host storage's bytes alive, which holding a tensor does not. Until it is released or
// dropped, `resize_` raises and `share_memory_` frees nothing.
class Hold {
 public:
  // Null if those bytes cannot be held.
  static std::shared_ptr<Hold> Take(const Torch& torch, nb::handle tensor, const Storage& storage);

  explicit Hold(std::shared_ptr<SwappedStorage> swapped) : swapped_(std::move(swapped)) {}
  void Release() { swapped_.reset(); }

 private:
  std::shared_ptr<SwappedStorage> swapped_;
};

using Holds = std::vector<std::shared_ptr<Hold>>;

// Lets PyTorch resize those storages again, and empties the list.
void ReleaseAll(Holds& holds);

// Checks that the view lies within `storage`, and makes it keep that alive, with `hold` if there is
// one. Its transfers fail once the storage has other bytes, unless the old ones are held. If a
// tensor is `followed`, they fail even then, and also once it has another storage.
void Protect(HeldView& held, std::string_view name, Storage storage, std::shared_ptr<Hold> hold,
             nb::handle followed);

}  // namespace tensorferry::python
