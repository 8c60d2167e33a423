// A norm's per-channel coefficients, laid out for vector loops.
#pragma once

#include <vector>

#include "cpu/vec.h"
#include "kernels/batch_norm.h"

namespace fusedet::batch_norm {

// Per-channel values, padded so that the last two vectors can be read whole.
template <typename M>
std::vector<M> channel_table(int64_t channels) {
  return std::vector<M>(round_up(channels, 2 * kWidth));
}

template <typename M>
struct AffineVector {
  Vec<M> mean, scale, shift;

  FUSEDET_INLINE Vec<M> operator()(const Vec<M>& x) const { return (x - mean) * scale + shift; }
};

template <typename M>
struct AffineTable {
  std::vector<M> mean, scale, shift;

  AffineTable() = default;

  template <typename F>
  AffineTable(int64_t channels, const F& affine_of)
      : mean(channel_table<M>(channels)), scale(mean), shift(mean) {
    for (int64_t c = 0; c < channels; ++c) {
      const Affine<M> affine = affine_of(c);
      mean[c] = affine.mean;
      scale[c] = affine.scale;
      shift[c] = affine.shift;
    }
  }

  FUSEDET_INLINE AffineVector<M> at(int64_t c) const {
    return {load(&mean[c]), load(&scale[c]), load(&shift[c])};
  }

  FUSEDET_INLINE Vec<M> operator()(const Vec<M>& x, int64_t c) const { return at(c)(x); }
};

template <typename M>
AffineTable<M> forward_table(const Norm& norm, int64_t channels) {
  return {channels, [&](int64_t c) { return forward_affine<M>(norm, channels, c); }};
}

// All zero where the statistics were constants.
template <typename M>
AffineTable<M> correction_table(const GradInputParams& p) {
  return {p.shape.channels,
          [&](int64_t c) { return p.sums ? grad_correction<M>(p, c) : Affine<M>{}; }};
}

}  // namespace fusedet::batch_norm
