// GELU and its slope, as exactly as results of type T need them.
#pragma once

#include "cpu/exponentials.h"

namespace fusedet {

// The standard normal distribution at x.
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

// A polynomial that goes from exactly 0 at -4.25 to exactly 1 at 4.25, and stays so beyond.
FUSEDET_INLINE Vec<float> odd_step(const Vec<float>& x, const float (&terms)[8]) {
  using V = Vec<float>;
  const V t = Bounds<float>{-1, 1}(x * V::all(1 / 4.25f)), u = t * t, u2 = u * u,
          half = V::all(0.5f);
  const auto pair = [&](int i)
                        FUSEDET_LAMBDA { return V::all(terms[i]) + V::all(terms[i + 1]) * u; };
  const V series = (pair(0) + pair(2) * u2) + (pair(4) + pair(6) * u2) * (u2 * u2);
  return (half + t * half) + (t * u - t) * series;
}

// In bfloat16 these two are minimax fits, which err by 5e-5 and by 2e-4.
template <typename T, typename M>
FUSEDET_INLINE Vec<M> gelu(const Vec<M>& x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return x * odd_step(x, {-1.195954f, 3.915589f, -9.88459f, 18.82223f, -26.05475f, 24.18356f,
                            -13.16288f, 3.128652f});
  } else {
    return x * Normal<M>(x).below;
  }
}

template <typename T, typename M>
FUSEDET_INLINE Vec<M> gelu_slope(const Vec<M>& x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return odd_step(x, {-2.887438f, 17.30696f, -61.56605f, 141.1287f, -210.6381f, 195.779f,
                        -101.8482f, 22.45782f});
  } else {
    const Normal<M> normal(x);
    return normal.below + x * normal.density;
  }
}

}  // namespace fusedet
