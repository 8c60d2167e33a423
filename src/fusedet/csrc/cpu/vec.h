// Sixteen channels at a time, in as many registers as the machine needs for that.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "cpu/half.h"
#include "kernels/common.h"

// Marks a lambda that must melt into its caller's loop.
#define FUSEDET_LAMBDA __attribute__((always_inline))

namespace fusedet {

#if defined(__AVX512F__)
constexpr int kRegisterBytes = 64;
#elif defined(__AVX2__)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif

constexpr int kWidth = 16;

// A distance between rows of `size` values. An odd number of vectors spreads the rows over the
// cache's sets.
inline int64_t odd_pitch(int64_t size) { return (ceil_div(size, kWidth) | 1) * kWidth; }

// GCC compares vectors wider than a register lane by lane, hence the explicit parts.
template <typename M>
struct Vec {
  static constexpr int kLanes = kRegisterBytes / sizeof(M);
  static constexpr int kParts = kWidth / kLanes;
  using Part = Simd<M, kLanes>;

  Part parts[kParts];

  // The vector whose parts are part(0), part(1), ...
  template <typename F>
  static FUSEDET_INLINE Vec from_parts(const F& part) {
    Vec result;
#pragma GCC unroll 8
    for (int i = 0; i < kParts; ++i) result.parts[i] = part(i);
    return result;
  }

  static FUSEDET_INLINE Vec all(M value) {
    return from_parts([&](int) FUSEDET_LAMBDA { return value - Part{}; });
  }

#define FUSEDET_VEC_OPERATOR(op)                                                       \
  friend FUSEDET_INLINE Vec operator op(const Vec& a, const Vec& b) {                  \
    return from_parts([&](int i) FUSEDET_LAMBDA { return a.parts[i] op b.parts[i]; }); \
  }
  FUSEDET_VEC_OPERATOR(+)
  FUSEDET_VEC_OPERATOR(-)
  FUSEDET_VEC_OPERATOR(*)
#undef FUSEDET_VEC_OPERATOR

  FUSEDET_INLINE void operator+=(const Vec& other) { *this = *this + other; }
};

// Zeros that start on a cache line.
template <typename M>
class AlignedBuffer {
 public:
  explicit AlignedBuffer(int64_t size) : vectors_(ceil_div(size, kWidth)) {}

  M* data() { return reinterpret_cast<M*>(vectors_.data()); }
  const M* data() const { return reinterpret_cast<const M*>(vectors_.data()); }

 private:
  std::vector<Vec<M>> vectors_;
};

// A thread's working memory, which it keeps from call to call. It holds leftovers.
void* scratch_bytes(int slot, size_t bytes);

template <typename T>
T* scratch(int slot, int64_t count) {
  return static_cast<T*>(scratch_bytes(slot, count * sizeof(T)));
}

// Reads `count` values from any address; the other lanes are 0.
template <typename T>
FUSEDET_INLINE Vec<Math<T>> load(const T* source, int count = kWidth) {
  using V = Vec<Math<T>>;
#ifdef __AVX512F__
  if constexpr (std::is_same_v<T, float>) {
    if (count < kWidth) return {_mm512_maskz_loadu_ps((1u << count) - 1, source)};
  }
#endif
#if defined(__AVX512BW__) && defined(__AVX512VL__)
  if constexpr (std::is_same_v<T, BFloat16>) {
    const __m256i bits = count < kWidth ? _mm256_maskz_loadu_epi16((1u << count) - 1, source)
                                        : _mm256_loadu_si256((const __m256i*)source);
    return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16))};
  }
#endif
  T padded[kWidth];
  if (count < kWidth) {
    std::memset(padded, 0, sizeof(padded));
    std::memcpy(padded, source, count * sizeof(T));
    source = padded;
  }
  return V::from_parts([&](int i)
                           FUSEDET_LAMBDA { return widen<V::kLanes>(source + i * V::kLanes); });
}

// The instruction that rounds to bfloat16 takes subnormals to zero, as those that multiply it do.
enum class Subnormals { kKept, kMayVanish };

template <Subnormals kSubnormals = Subnormals::kKept, typename T>
FUSEDET_INLINE void store(T* target, const Vec<Math<T>>& value, int count = kWidth) {
  using V = Vec<Math<T>>;
#ifdef __AVX512F__
  if constexpr (std::is_same_v<T, float>) {
    if (count < kWidth) return _mm512_mask_storeu_ps(target, (1u << count) - 1, value.parts[0]);
  }
#endif
#ifdef __AVX512BF16__
  if constexpr (std::is_same_v<T, BFloat16>) {
    constexpr int kSubnormal = 0x20;
    if (kSubnormals == Subnormals::kMayVanish ||
        !_mm512_fpclass_ps_mask(value.parts[0], kSubnormal)) [[likely]] {
      const __m256i bits = (__m256i)_mm512_cvtneps_pbh(value.parts[0]);
      return count < kWidth ? _mm256_mask_storeu_epi16(target, (1u << count) - 1, bits)
                            : _mm256_storeu_si256((__m256i*)target, bits);
    }
  }
#endif
  T padded[kWidth];
  T* whole = count < kWidth ? padded : target;
#pragma GCC unroll 8
  for (int i = 0; i < V::kParts; ++i) narrow<V::kLanes>(whole + i * V::kLanes, value.parts[i]);
  if (count < kWidth) std::memcpy(target, padded, count * sizeof(T));
}

// The values as they are once stored in a T.
template <typename T>
FUSEDET_INLINE Vec<Math<T>> rounded(const Vec<Math<T>>& value) {
  if constexpr (sizeof(T) > 2) return value;
  T stored[kWidth];
  store<Subnormals::kMayVanish>(stored, value);
  return load(stored);
}

template <typename T>
FUSEDET_INLINE Math<T> load_one(const T* source) {
  return widen<1>(source)[0];
}

template <typename T>
FUSEDET_INLINE void store_one(T* target, Math<T> value) {
  narrow<1>(target, Simd<Math<T>, 1>{value});
}

// Calls body(first channel, count) across a row. The count is a constant for whole vectors.
template <typename Body>
FUSEDET_INLINE void for_each_vector(int64_t channels, const Body& body) {
  int64_t c = 0;
  for (; c + kWidth <= channels; c += kWidth) body(c, kWidth);
  if (c < channels) body(c, int(channels - c) % kWidth);
}

// The clamps keep NaN. GCC makes two instructions of each.
template <typename M>
FUSEDET_INLINE Vec<M> at_least(const Vec<M>& v, M low) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<M, float>) return {_mm512_max_ps(_mm512_set1_ps(low), v.parts[0])};
#endif
  return Vec<M>::from_parts([&](int i)
                                FUSEDET_LAMBDA { return v.parts[i] < low ? low : v.parts[i]; });
}

template <typename M>
FUSEDET_INLINE Vec<M> at_most(const Vec<M>& v, M high) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<M, float>) return {_mm512_min_ps(_mm512_set1_ps(high), v.parts[0])};
#endif
  return Vec<M>::from_parts([&](int i)
                                FUSEDET_LAMBDA { return v.parts[i] > high ? high : v.parts[i]; });
}

template <typename M>
struct Bounds {
  M low = -INFINITY, high = INFINITY;

  FUSEDET_INLINE Vec<M> operator()(const Vec<M>& v) const {
    return at_most(at_least(v, low), high);
  }
};

// Bit i is set where a[i] <= b[i].
template <typename M>
FUSEDET_INLINE uint32_t bits_less_equal(const Vec<M>& a, const Vec<M>& b) {
  uint32_t bits = 0;
#pragma GCC unroll 8
  for (int i = 0; i < Vec<M>::kParts; ++i) {
    const int first = i * Vec<M>::kLanes;
#ifdef __AVX2__  // Vector types have no spelling for this one instruction.
    if constexpr (std::is_same_v<M, float>) {
#ifdef __AVX512F__
      bits |= _mm512_cmp_ps_mask(a.parts[i], b.parts[i], _CMP_LE_OQ) << first;
#else
      bits |= _mm256_movemask_ps(_mm256_cmp_ps(a.parts[i], b.parts[i], _CMP_LE_OQ)) << first;
#endif
      continue;
    }
#endif
    const auto holds = a.parts[i] <= b.parts[i];
#pragma GCC unroll 16
    for (int lane = 0; lane < Vec<M>::kLanes; ++lane) bits |= holds[lane] & (1 << (first + lane));
  }
  return bits;
}

// v[i] where bit i is set, else 0.
template <typename M>
FUSEDET_INLINE Vec<M> keep_bits(const Vec<M>& v, uint32_t bits) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<M, float>) return {_mm512_maskz_mov_ps(bits, v.parts[0])};
#endif
  using Int = std::conditional_t<sizeof(M) == 8, int64_t, int32_t>;
  return Vec<M>::from_parts([&](int i) FUSEDET_LAMBDA {
    Simd<Int, Vec<M>::kLanes> lane_bits;
#pragma GCC unroll 16
    for (int lane = 0; lane < Vec<M>::kLanes; ++lane) {
      lane_bits[lane] = 1 << (i * Vec<M>::kLanes + lane);
    }
    return (lane_bits & Int(bits)) != 0 ? v.parts[i] : M(0);
  });
}

// The gradient g of bounds(v), as that of v.
template <typename M>
FUSEDET_INLINE Vec<M> unless_clamped(const Vec<M>& g, const Vec<M>& v, Bounds<M> bounds) {
  return Vec<M>::from_parts([&](int i) FUSEDET_LAMBDA {
    const auto above = v.parts[i] <= bounds.low ? M(0) : g.parts[i];
    return v.parts[i] >= bounds.high ? M(0) : above;
  });
}

template <typename Body>
void dispatch_without_half(Context context, const Body& body) {
  dispatch_dtype<BFloat16, BFloat16>(context.dtype, body);
}

template <typename Body>
void dispatch(Context context, const Body& body) {
  dispatch_dtype<Half, BFloat16>(context.dtype, body);
}

}  // namespace fusedet
