#include "tensor/elementwise.h"

#include "tensor/kernels/float_cast.h"

namespace tensorferry {
namespace {

static_assert(static_cast<int>(DType::kFloat16) == 9 && static_cast<int>(DType::kFloat64) == 12);

template <typename T>
constexpr bool kIsFloat = kIsHalf<T> || std::is_floating_point_v<T>;

template <typename T>
void Add(const Elementwise& job) {
  const auto* a = static_cast<const T*>(job.a);
  const auto* b = static_cast<const T*>(job.b);
  auto* out = static_cast<T*>(job.out);
  const size_t count = job.count;
  if (job.b_is_scalar) {
    const T scalar = *b;
    for (size_t i = 0; i < count; ++i) out[i] = AddElements(a[i], scalar);
  } else {
    for (size_t i = 0; i < count; ++i) out[i] = AddElements(a[i], b[i]);
  }
}

template <typename To, typename From>
void Cast(const Elementwise& job) {
  const auto* in = static_cast<const From*>(job.a);
  auto* out = static_cast<To*>(job.out);
  for (size_t i = 0, count = job.count; i < count; ++i) out[i] = CastElement<To>(in[i]);
}

}  // namespace

Elementwise CastOf(DType from, const void* source, DType to, void* out, size_t count) {
  return {source, nullptr, out, count, static_cast<uint32_t>(from), static_cast<uint32_t>(to),
          false};
}

Elementwise SumOf(DType dtype, const void* a, const void* b, bool b_is_scalar, void* out,
                  size_t count) {
  const auto type = static_cast<uint32_t>(dtype);
  return {a, b, out, count, type, type, b_is_scalar};
}

void ComputeOnHost(const Elementwise& job) {
  const auto from = static_cast<DType>(job.dtype);
  const auto to = static_cast<DType>(job.out_dtype);
  if (from != to && IsCastableFloat(from) && IsCastableFloat(to)) {
    return CastFloats(static_cast<std::byte*>(job.out), to, static_cast<const std::byte*>(job.a),
                      from, job.count, Stores::kCached);
  }
  WithElementType(job.dtype, [&]<typename From>(From) {
    if (job.b != nullptr) return Add<From>(job);
    WithElementType(job.out_dtype, [&]<typename To>(To) {
      if constexpr (!kIsFloat<From> || !kIsFloat<To> || std::is_same_v<From, To>) {
        Cast<To, From>(job);
      }
    });
  });
}

}  // namespace tensorferry
