// What softplus and GELU are made of, each to about one rounding error.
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

// The standard normal distribution at x. GELU is x * below, and its slope below + x * density.
template <typename M>
struct Normal {
  Vec<M> below, density;

  FUSEDET_INLINE explicit Normal(const Vec<M>& x) {
    constexpr M kPeak = 0.39894228040143267794;
    for (int i = 0; i < Vec<M>::kParts; ++i) {
      const auto value = x.parts[i];
      if constexpr (std::is_same_v<M, double>) {
        for (int lane = 0; lane < Vec<M>::kLanes; ++lane) {
          below.parts[i][lane] = std::erfc(-value[lane] * M_SQRT1_2) / 2;
          density.parts[i][lane] = kPeak * std::exp(-value[lane] * value[lane] / 2);
        }
      } else {
        // Abramowitz and Stegun's 26.2.17. Beyond 10 the tail would turn subnormal, which is slow.
        auto size = (FloatRegister)((Simd<int32_t, Vec<M>::kLanes>)value & INT32_MAX);
        size = size > 10.0f ? 10.0f : size;
        const FloatRegister t = 1.0f / (1.0f + 0.2316419f * size);
        FloatRegister series = 1.330274429f * t;
#pragma GCC unroll 4
        for (const float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
          series = (series + term) * t;
        density.parts[i] = kPeak * exp_of_negative(-0.5f * size * size);
        const FloatRegister tail = density.parts[i] * series;
        below.parts[i] = value < 0 ? tail : 1.0f - tail;
      }
    }
  }
};

}  // namespace fusedet
