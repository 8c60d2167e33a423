// Conversion between stored elements and registers, for all four element types.
//
// The 16-bit types are converted with integer vector arithmetic: `_Float16` and `__bf16` are
// missing from compilers that are still common. vec.h has shortcuts for bfloat16 on x86.
#pragma once

#include <cstring>

#include "kernels/common.h"

namespace fusedet {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <typename T, int N>
struct SimdOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

// A compiler vector of N lanes. A C-style cast between two of one size keeps the bits.
template <typename T, int N>
using Simd = typename SimdOf<T, N>::type;

// What moves a float16 exponent, placed in a float32, to float32's bias.
constexpr uint32_t kRebias = (127 - 15) << 23;
constexpr uint32_t kFloatInfinity = 0x7f800000;

template <int N, typename T>
FUSEDET_INLINE Simd<Math<T>, N> widen(const T* source) {
  using Floats = Simd<Math<T>, N>;
  if constexpr (sizeof(T) > 2) {
    Floats values;
    std::memcpy(&values, source, sizeof(values));
    return values;
  } else {
    using Words = Simd<uint32_t, N>;
    Simd<uint16_t, N> stored;
    std::memcpy(&stored, source, sizeof(stored));
    const Words bits = __builtin_convertvector(stored, Words);
    if constexpr (std::is_same_v<T, BFloat16>) {
      return (Floats)(bits << 16);
    } else {
      const Words magnitude = bits & 0x7fff;
      const Floats subnormal =
          __builtin_convertvector((Simd<int32_t, N>)magnitude, Floats) * 0x1p-24f;
      Words result = (magnitude << 13) + kRebias;
      result = magnitude < 0x0400 ? (Words)subnormal : result;
      result = magnitude >= 0x7c00 ? result | kFloatInfinity : result;
      return (Floats)(result | (bits & 0x8000) << 16);
    }
  }
}

// Each lane's nearest bfloat16, in its low half.
template <int N>
FUSEDET_INLINE Simd<uint32_t, N> bfloat16_bits(const Simd<float, N>& values) {
  const auto bits = (Simd<uint32_t, N>)values;
  return values != values ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Rounds to nearest, ties to even.
template <int N, typename T>
FUSEDET_INLINE void narrow(T* target, const Simd<Math<T>, N>& values) {
  if constexpr (sizeof(T) > 2) {
    std::memcpy(target, &values, sizeof(values));
  } else {
    using Words = Simd<uint32_t, N>;
    Words result;
    if constexpr (std::is_same_v<T, BFloat16>) {
      result = bfloat16_bits<N>(values);
    } else {
      const Words bits = (Words)values, magnitude = bits & 0x7fffffff;
      // Adding 0.5 leaves a multiple of 2^-24, the subnormal step, in the low bits.
      const Words subnormal = (Words)((Simd<float, N>)magnitude + 0.5f) & 0xffff;
      result = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
      result = magnitude < kRebias + (1 << 23) ? subnormal : result;
      result = result > 0x7c00 ? 0x7c00 : result;
      result |= bits >> 16 & 0x8000;
      result = magnitude > kFloatInfinity ? 0x7fff : result;
    }
    const auto stored = __builtin_convertvector(result, Simd<uint16_t, N>);
    std::memcpy(target, &stored, sizeof(stored));
  }
}

}  // namespace fusedet
