#include "python/native/storage.h"

#include <string>

#include "base/status.h"
#include "base/text.h"
#include "python/native/calls.h"
#include "tensor/strided.h"

namespace tensorferry::python {
namespace {

// A pointer inside one of PyTorch's objects, and the value that it had.
struct Field {
  // The library's threads never take the GIL, so they cannot ask PyTorch. Both pointers are among
  // their objects' first members, and finding them by value needs no header of PyTorch's.
  static Field Find(uintptr_t object, uintptr_t value) {
    const auto* words = reinterpret_cast<const uintptr_t*>(object);  // NOLINT(*-no-int-to-ptr)
    for (const uintptr_t* word = words; word != words + 8; ++word) {
      if (*word == value) return {word, value};
    }
    Check(
        absl::UnimplementedError("this version of PyTorch lays its tensors out in an unknown way"));
    return {};
  }

  bool unchanged() const { return __atomic_load_n(place, __ATOMIC_RELAXED) == value; }

  const uintptr_t* place = nullptr;
  uintptr_t value = 0;
};

// Fails a transfer once its tensor no longer has the memory that was viewed. The view owns it, and
// the data plane calls Check before each chunk, without the GIL.
class StorageGuard : public internal::MemoryGuard {
 public:
  StorageGuard(std::string name, Field storage, Field data)
      : name_(std::move(name)), storage_(storage), data_(data) {}

  absl::Status Check() const override {
    if (storage_.unchanged() && data_.unchanged()) return absl::OkStatus();
    return Error(absl::StatusCode::kFailedPrecondition, "the tensor",
                 name_.empty() ? "" : " " + Quoted(name_),
                 " has freed or left the memory that was in use, as by resize_, share_memory_ or "
                 "assigning to its data");
  }

 private:
  const std::string name_;
  const Field storage_;
  const Field data_;
};

}  // namespace

void Protect(HeldView& held, nb::object owners, const nb::str& name, uintptr_t tensor,
             uintptr_t storage, uintptr_t address, size_t size, bool watches) {
  const MutableBytes extent = Checked(StridedBytes::From(held.view, Access::kRead)).Extent();
  if (extent.empty()) return;
  const uintptr_t offset = reinterpret_cast<uintptr_t>(extent.data()) - address;
  if (offset > size || extent.size() > size - offset) {
    Check(Invalid("its storage has been freed, moved or made smaller than the tensor"));
  }
  held.storage_owners = std::move(owners);
  if (!watches) return;
  const char* text = name.c_str();
  if (text == nullptr) throw nb::python_error();
  held.guard = std::make_unique<StorageGuard>(text, Field::Find(tensor, storage),
                                              Field::Find(storage, address));
  held.view.guard = held.guard.get();
}

nb::ndarray<nb::array_api> AliasBytes(uintptr_t address, size_t size, nb::handle owner) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<void*>(address),
          1,
          &size,
          owner,
          nullptr,
          nb::dtype<uint8_t>(),
          nb::device::cpu::value};
}

}  // namespace tensorferry::python
