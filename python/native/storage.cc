#include "python/native/storage.h"

#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"

#include "base/status.h"
#include "base/text.h"
#include "python/native/calls.h"
#include "python/native/objects.h"
#include "tensor/strided.h"

namespace tensorferry::python {
namespace {

constexpr const char* kStorageGone =
    "its storage has been freed, moved or made smaller than the tensor";

// A pointer inside one of PyTorch's objects, and the value that it had. An empty one never changes.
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

  bool unchanged() const {
    return place == nullptr || __atomic_load_n(place, __ATOMIC_RELAXED) == value;
  }

  const uintptr_t* place = nullptr;
  uintptr_t value = 0;
};

// What a view of a tensor keeps. It fails a transfer once the tensor no longer has the memory that
// was viewed: the data plane calls Check before each chunk, without the GIL.
struct StorageGuard : internal::MemoryGuard {
  absl::Status Check() const override {
    if (storage_field.unchanged() && data_field.unchanged()) return absl::OkStatus();
    return Error(absl::StatusCode::kFailedPrecondition, "the tensor",
                 name.empty() ? "" : " " + Quoted(name),
                 " has freed or left the memory that was in use, as by resize_, share_memory_ or "
                 "assigning to its data");
  }

  std::string name;
  Field storage_field;
  Field data_field;
  MemoryOwner array;
  nb::object storage;
  nb::object tensor;
  nb::object weak_tensor;  // With one, `swap_tensors` refuses to take the watched object away.
  std::shared_ptr<Hold> hold;
};

// Owns a storage's bytes for its alias, which any thread may drop.
struct AliasedBytes {
  ~AliasedBytes() {
    if (!storage.is_valid() || Py_IsInitialized() == 0) return;
    const nb::gil_scoped_acquire gil;
    storage.dec_ref();
  }

  nb::handle storage;
};

// By identity and address. Nothing gives up the GIL between a change here and its swap.
auto& SwappedStorages() {
  using Key = std::pair<uintptr_t, uintptr_t>;
  static auto* const kAll = new absl::flat_hash_map<Key, std::weak_ptr<SwappedStorage>>();
  return *kAll;
}

std::shared_ptr<SwappedStorage> FindSwapped(const Storage& storage) {
  const auto found = SwappedStorages().find(std::pair(storage.identity, storage.address));
  return found == SwappedStorages().end() ? nullptr : found->second.lock();
}

// A storage that points to another's bytes, and keeps `bytes` alive.
struct Alias {
  nb::object storage;
  std::shared_ptr<AliasedBytes> bytes;
};

// This is most of a hold's time, but aliases must not be kept for reuse. Their small allocations
// would lie between the program's freed tensors, and glibc's heap would grow by a tensor for each.
Alias MakeAlias(const Torch& torch, const Storage& of) {
  auto bytes = std::make_shared<AliasedBytes>();
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  TensorView all(reinterpret_cast<uint8_t*>(of.address), {static_cast<int64_t>(of.size)});
  nb::object storage = Ask<"untyped_storage">(torch.Wrap(Tensor(std::move(all), bytes), {}));
  return {std::move(storage), std::move(bytes)};
}

// Other processes know shared memory by its owner, and so does CUDA pinned memory.
bool CanHold(const Torch& torch, nb::handle tensor, nb::handle storage) {
  return Has<"_swap_data_ptr_">(storage) && !IsTrue(Ask<"is_shared">(storage)) &&
         !(IsTrue(Ask<"is_initialized">(torch.cuda)) && IsTrue(Ask<"is_pinned">(tensor)));
}

}  // namespace

// A storage that only points to its bytes, which belong to another until this is destroyed.
class SwappedStorage {
 public:
  SwappedStorage(Storage storage, Alias alias)
      : storage_(std::move(storage)), bytes_(std::move(alias.bytes)) {
    Ask<"_swap_data_ptr_">(storage_.object, alias.storage);
    bytes_->storage = alias.storage.release();
  }
  SwappedStorage(const SwappedStorage&) = delete;
  SwappedStorage& operator=(const SwappedStorage&) = delete;

  ~SwappedStorage() {
    SwappedStorages().erase(std::pair(storage_.identity, storage_.address));
    if (Py_IsInitialized() == 0) return;
    const nb::error_scope keep_raised;
    try {
      uintptr_t address = 0;
      const bool is_known = nb::try_cast(Ask<"data_ptr">(storage_.object), address);
      if (!is_known || address != storage_.address) return;
      Ask<"_swap_data_ptr_">(storage_.object, bytes_->storage);
      std::exchange(bytes_->storage, {}).dec_ref();
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(storage_.object.type());
    }
  }

 private:
  const Storage storage_;
  const std::shared_ptr<AliasedBytes> bytes_;
};

Storage::Storage(nb::handle tensor)
    : object(Ask<"untyped_storage">(tensor)),
      identity(nb::cast<uintptr_t>(Get<"_cdata">(object))),
      address(nb::cast<uintptr_t>(Ask<"data_ptr">(object))),
      size(nb::cast<size_t>(Ask<"nbytes">(object))) {}

std::shared_ptr<Hold> Hold::Take(const Torch& torch, nb::handle tensor, const Storage& storage) {
  std::shared_ptr<SwappedStorage> swapped = FindSwapped(storage);
  if (swapped != nullptr) return std::make_shared<Hold>(std::move(swapped));
  if (!CanHold(torch, tensor, storage.object)) return nullptr;
  Alias alias = MakeAlias(torch, storage);
  // Other threads may have run meanwhile.
  if (nb::cast<uintptr_t>(Ask<"data_ptr">(storage.object)) != storage.address) {
    Check(Invalid(kStorageGone));
  }
  swapped = FindSwapped(storage);
  if (swapped == nullptr) {
    swapped = std::make_shared<SwappedStorage>(storage, std::move(alias));
    SwappedStorages()[std::pair(storage.identity, storage.address)] = swapped;
  }
  return std::make_shared<Hold>(std::move(swapped));
}

void ReleaseAll(Holds& holds) {
  // Another thread may run, and call this too, while one is released.
  for (const std::shared_ptr<Hold>& hold : std::exchange(holds, {})) hold->Release();
}

void Protect(HeldView& held, std::string_view name, Storage storage, std::shared_ptr<Hold> hold,
             nb::handle followed) {
  const MutableBytes extent = Checked(StridedBytes::From(held.view, Access::kRead)).Extent();
  if (extent.empty()) return;
  const uintptr_t offset = reinterpret_cast<uintptr_t>(extent.data()) - storage.address;
  if (offset > storage.size || extent.size() > storage.size - offset) {
    Check(Invalid(kStorageGone));
  }
  auto guard = std::make_shared<StorageGuard>();
  if (followed.is_valid()) {
    guard->tensor = nb::borrow(followed);
    guard->weak_tensor = ResultOf([&] { return PyWeakref_NewRef(followed.ptr(), nullptr); });
    guard->storage_field =
        Field::Find(nb::cast<uintptr_t>(Get<"_cdata">(followed)), storage.identity);
  }
  if (followed.is_valid() || hold == nullptr) {
    guard->name = name;
    guard->data_field = Field::Find(storage.identity, storage.address);
    held.view.guard = guard.get();
  }
  guard->array = std::move(held.owner);
  guard->storage = std::move(storage.object);
  guard->hold = std::move(hold);
  held.owner = std::move(guard);
}

}  // namespace tensorferry::python
