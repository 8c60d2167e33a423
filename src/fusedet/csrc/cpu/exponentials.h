// The two halves of softplus for a register of floats, each to about one rounding error.
#pragma once

#include "cpu/vec.h"

namespace fusedet {

using FloatRegister = Vec<float>::Part;

// exp(x) for x <= 0. It stays at exp(-87), the last that is not subnormal, and keeps NaN.
FUSEDET_INLINE FloatRegister exp_of_negative(FloatRegister x) {
  using Words = Simd<uint32_t, Vec<float>::kLanes>;
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  constexpr float kRounder = 0x1.8p23f, kLog2E = 1.44269504f;
  // log(2) in two parts, the first so short that its multiples are exact.
  constexpr float kLog2High = 0.693359375f, kLog2Low = -2.12194440e-4f;
  x = x < -87.0f ? -87.0f : x;
  const FloatRegister rounded = x * kLog2E + kRounder, doublings = rounded - kRounder;
  const FloatRegister rest = x - doublings * kLog2High - doublings * kLog2Low;
  FloatRegister series = 1.0f / 5040 - FloatRegister{};
#pragma GCC unroll 8
  for (const float factorial : {720, 120, 24, 6, 2, 1, 1}) series = 1 / factorial + series * rest;
  return series * (FloatRegister)(((Words)rounded + 127) << 23);
}

// log(1 + x) for x from 0 to 1, as 2 atanh(x / (2 + x)).
FUSEDET_INLINE FloatRegister log1p_of_fraction(FloatRegister x) {
  // Below this the series is its first term, and a square would be subnormal, which is slow.
  constexpr float kNegligible = 1e-12f;
  const FloatRegister ratio = x / (2.0f + x), kept = ratio < kNegligible ? 0.0f : ratio;
  FloatRegister series = {};
#pragma GCC unroll 8
  for (int odd = 13; odd > 0; odd -= 2) series = 2.0f / odd + series * (kept * kept);
  return ratio * series;
}

}  // namespace fusedet
