// Tensors: views of the caller's memory, and results that the library allocated.
#pragma once

#include <array>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"

namespace tensorferry {

// The values travel between workers, so new ones go at the end.
enum class DType : uint8_t {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kFloat128,  // NumPy's 16-byte longdouble.
  kComplex32,
  kComplex64,
  kComplex128,
  kComplex256,
  kFloat8E4M3FN,
  kFloat8E4M3FNUZ,
  kFloat8E5M2,
  kFloat8E5M2FNUZ,
  kFloat8E8M0FNU,
  kFloat4E2M1FNx2,  // Two values in each one-byte element.
};

namespace internal {

struct DTypeInfo {
  std::string_view name;
  size_t size;
};

// In the order of DType.
inline constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {"bool", 1},           {"int8", 1},
    {"int16", 2},          {"int32", 4},
    {"int64", 8},          {"uint8", 1},
    {"uint16", 2},         {"uint32", 4},
    {"uint64", 8},         {"float16", 2},
    {"bfloat16", 2},       {"float32", 4},
    {"float64", 8},        {"float128", 16},
    {"complex32", 4},      {"complex64", 8},
    {"complex128", 16},    {"complex256", 32},
    {"float8_e4m3fn", 1},  {"float8_e4m3fnuz", 1},
    {"float8_e5m2", 1},    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1}, {"float4_e2m1fn_x2", 1},
});
static_assert(kDTypes.size() == static_cast<size_t>(DType::kFloat4E2M1FNx2) + 1);

constexpr DTypeInfo InfoOf(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  return index < kDTypes.size() ? kDTypes[index] : DTypeInfo{"unknown", 0};
}

// Tells whether a view's memory is still its tensor's, for a language whose tensors can free or
// move it. Any thread may call it.
class MemoryGuard {
 public:
  virtual ~MemoryGuard() = default;
  virtual absl::Status Check() const = 0;
};

}  // namespace internal

// Bytes per element; 0 for a value that is no DType.
constexpr size_t SizeOf(DType dtype) { return internal::InfoOf(dtype).size; }
// PyTorch's and NumPy's spelling, such as "bfloat16".
constexpr std::string_view NameOf(DType dtype) { return internal::InfoOf(dtype).name; }

template <typename T>
consteval DType DTypeOf() {
  using enum DType;
  if constexpr (std::is_same_v<T, bool>) {
    return kBool;
  } else if constexpr (std::is_integral_v<T> && std::is_signed_v<T>) {
    return sizeof(T) == 1 ? kInt8 : sizeof(T) == 2 ? kInt16 : sizeof(T) == 4 ? kInt32 : kInt64;
  } else if constexpr (std::is_integral_v<T>) {
    return sizeof(T) == 1 ? kUInt8 : sizeof(T) == 2 ? kUInt16 : sizeof(T) == 4 ? kUInt32 : kUInt64;
  } else if constexpr (std::is_floating_point_v<T>) {
    return sizeof(T) == 4 ? kFloat32 : sizeof(T) == 8 ? kFloat64 : kFloat128;
  } else if constexpr (std::is_same_v<T, std::complex<float>>) {
    return kComplex64;
  } else {
    static_assert(std::is_same_v<T, std::complex<double>>, "name the DType of this element type");
    return kComplex128;
  }
}

enum class DeviceType : uint8_t { kCpu, kGpu };

// One of a worker's devices.
struct DeviceId {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  friend bool operator==(const DeviceId&, const DeviceId&) = default;
};

// The library that a tensor came from. An allocated result has its source's, so that Python can
// give back the same kind.
enum class Origin : uint8_t { kOther, kNumPy, kTorch };

using Dims = absl::InlinedVector<int64_t, 4>;

// Describes memory without owning it. An empty shape is a scalar. Strides count elements and may
// be negative, or zero in a source; none means row-major.
struct TensorView {
  TensorView() = default;
  TensorView(void* data, DType dtype, Dims shape, Dims strides = {})
      : data(data), dtype(dtype), shape(std::move(shape)), strides(std::move(strides)) {}
  TensorView(const void* data, DType dtype, Dims shape, Dims strides = {})
      : TensorView(const_cast<void*>(data), dtype, std::move(shape), std::move(strides)) {
    read_only = true;
  }
  template <typename T>
  TensorView(T* data, Dims shape, Dims strides = {})
      : TensorView(data, DTypeOf<std::remove_const_t<T>>(), std::move(shape), std::move(strides)) {}

  int64_t element_count() const {
    uint64_t count = 1;
    for (int64_t extent : shape) count *= static_cast<uint64_t>(extent);
    return static_cast<int64_t>(count);
  }
  size_t byte_size() const { return static_cast<size_t>(element_count()) * SizeOf(dtype); }

  void* data = nullptr;
  DType dtype = DType::kUInt8;
  Dims shape;
  Dims strides;
  DeviceId device;
  bool read_only = false;  // Refused as a destination.
  Origin origin = Origin::kOther;
  const internal::MemoryGuard* guard = nullptr;  // For language bindings.
};

// Named tensors that travel as one message.
using TensorGroup = std::vector<std::pair<std::string, TensorView>>;

// A row-major tensor that owns its memory. Copies share it, and it may outlive its worker.
class Tensor {
 public:
  Tensor() = default;
  Tensor(TensorView view, std::shared_ptr<void> memory)
      : view_(std::move(view)), memory_(std::move(memory)) {}

  const TensorView& view() const { return view_; }
  DType dtype() const { return view_.dtype; }
  const Dims& shape() const { return view_.shape; }
  template <typename T = void>
  T* data() const {
    return static_cast<T*>(view_.data);
  }

 private:
  TensorView view_;
  std::shared_ptr<void> memory_;
};

}  // namespace tensorferry
