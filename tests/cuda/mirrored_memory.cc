// Runs the conformance suite on GPU memory: each transfer gets a copy of its tensors on a GPU.
// When a transfer fails, its copy is overwritten at once, and must stay so until the test ends.

#include <list>
#include <map>
#include <mutex>

#include "tensor/strided.h"
#include "tests/conformance/test_memory.h"
#include "tests/cuda/gpu_data.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

constexpr uint8_t kReused = 0xd7;

std::mutex reused_mutex;
std::list<GpuData> reused;

class Mirror {
 public:
  Mirror(TensorGroup group, Access access) : group_(std::move(group)), access_(access) {
    std::map<std::byte*, std::byte*> extents;
    for (const auto& [name, view] : group_) {
      const MutableBytes extent = Must(StridedBytes::From(view, access)).Extent();
      if (view.byte_size() == 0) continue;
      extents[extent.data()] = std::max(extents[extent.data()], extent.data() + extent.size());
    }
    // Views that touch stay in one allocation.
    for (auto next = extents.begin(); next != extents.end();) {
      auto [start, end] = *next;
      for (; next != extents.end() && next->first <= end; ++next) end = std::max(end, next->second);
      const int gpu = access == Access::kRead ? 0 : SecondGpu();
      (originals_[start] = &copies_.emplace_back(end - start, gpu))->Write(start);
    }
    for (auto& [name, view] : group_) {
      if (view.byte_size() == 0) continue;
      auto* data = static_cast<std::byte*>(view.data);
      const auto& [start, copy] = *std::prev(originals_.upper_bound(data));
      view.data = copy->data() + (data - start);
      view = copy->OnGpu(view);
    }
  }

  const TensorGroup& group() const { return group_; }

  void End(bool ok) {
    for (const auto& [start, copy] : originals_) {
      if (access_ == Access::kWrite) std::memcpy(start, copy->Read().data(), copy->size());
      if (!ok) copy->Write(Data(copy->size(), kReused).data());
    }
    const std::lock_guard lock(reused_mutex);
    if (!ok) reused.splice(reused.end(), copies_);
  }

 private:
  TensorGroup group_;
  Access access_;
  std::list<GpuData> copies_;
  std::map<std::byte*, GpuData*> originals_;
};

Tensor ToHost(const Tensor& tensor) {
  const auto bytes = std::make_shared<Data>(Download(tensor.view()));
  return {TensorView(static_cast<void*>(bytes->data()), tensor.dtype(), tensor.shape()), bytes};
}

template <typename T>
class MirroredFuture : public internal::FutureState {
 public:
  template <typename Begin>
  static Future<T> Start(const TensorGroup& tensors, Begin begin, bool allocates = false) {
    const auto state = std::make_shared<MirroredFuture>(tensors, allocates);
    state->inner_ = begin(state->mirror_.group());
    if constexpr (std::is_void_v<T>) {
      return Future<T>(state);
    } else {
      return Future<T>(state, &state->message_);
    }
  }

  MirroredFuture(const TensorGroup& tensors, bool allocates)
      : mirror_(tensors, std::is_void_v<T> ? Access::kRead : Access::kWrite),
        allocates_(allocates) {}

  bool done() const override { return inner_.done() && (End(), true); }
  absl::Status Wait(absl::Duration timeout) override {
    absl::Status status = StatusOf(inner_.Wait(timeout));
    return done() ? StatusOf(inner_.Wait()) : status;
  }
  void Cancel() override { inner_.Cancel(); }
  void OnDone(std::function<void()> callback) override { inner_.OnDone(std::move(callback)); }

 private:
  void End() const {
    std::call_once(ended_, [this] {
      const auto result = inner_.Wait();
      mirror_.End(result.ok());
      if constexpr (!std::is_void_v<T>) {
        message_ = result.value_or(Message());
        if (result.ok() && allocates_ && !message_.is_group)
          message_.tensor = ToHost(message_.tensor);
        for (auto& [name, tensor] : message_.group) tensor = ToHost(tensor);
      }
    });
  }

  mutable Mirror mirror_;
  const bool allocates_;
  Future<T> inner_;
  mutable std::once_flag ended_;
  mutable Message message_;
};

}  // namespace

bool TensorsAreOnGpu() { return true; }

Future<void> TestSession::Send(std::string_view name, const TensorView& tensor,
                               const SendOptions& options) {
  return MirroredFuture<void>::Start({{"", tensor}}, [&](const TensorGroup& on_gpu) {
    return Session::Send(name, on_gpu[0].second, options);
  });
}

Future<void> TestSession::Send(std::string_view name, const TensorGroup& group,
                               const SendOptions& options) {
  return MirroredFuture<void>::Start(
      group, [&](const TensorGroup& on_gpu) { return Session::Send(name, on_gpu, options); });
}

Future<Message> TestSession::Recv(std::string_view name, const RecvOptions& options) {
  RecvOptions to_gpu = options;
  to_gpu.device = absl::StrCat("cuda:", SecondGpu());
  return MirroredFuture<Message>::Start(
      {}, [&](const TensorGroup&) { return Session::Recv(name, to_gpu); }, /*allocates=*/true);
}

Future<Message> TestSession::Recv(std::string_view name, const TensorView& out,
                                  const RecvOptions& options) {
  return MirroredFuture<Message>::Start({{"", out}}, [&](const TensorGroup& on_gpu) {
    return Session::Recv(name, on_gpu[0].second, options);
  });
}

Future<Message> TestSession::Recv(std::string_view name, const TensorGroup& out,
                                  const RecvOptions& options) {
  return MirroredFuture<Message>::Start(
      out, [&](const TensorGroup& on_gpu) { return Session::Recv(name, on_gpu, options); });
}

void CheckMemoryAfterTest() {
  const std::lock_guard lock(reused_mutex);
  // Freeing memory runs whatever is still queued on the GPU.
  if (!reused.empty()) const GpuData flush(1);
  for (const GpuData& memory : std::exchange(reused, {})) {
    EXPECT_TRUE(memory.Read() == Data(memory.size(), kReused))
        << "written after its future was done";
  }
}

// A source's rows have gaps as wide as themselves.
void SetTrap(uint8_t* /*memory*/, size_t offset) {
  Simulation()->freeze_after_bytes = static_cast<int64_t>(offset / 2);
}

bool TrapsWork() { return Simulation() != nullptr; }

}  // namespace tensorferry
