// A few neighbouring outputs of a depthwise convolution, from rows that are padded with zeros.
#pragma once

#include "cpu/convolution_io.h"
#include "kernels/planewise.h"

namespace fusedet::planewise {

using namespace convolution;

// The outputs that are computed together, to share their loads. Their sums fill half the registers.
constexpr int kStrip = kRegisterBytes == 64 ? 8 : kRegisterBytes == 32 ? 4 : 2;
constexpr int kMostTaps = 7;

// The columns that whole strips read.
inline int64_t padded_width(const Axis& a) {
  return (round_up(a.y_size, kStrip) - 1) * a.stride + a.taps;
}

// Calls finish(i, sum) for each output. The lines' pixels are kPitch values apart from `offset` on,
// and `weights` has a vector for each tap.
template <int kTaps, int kStride, int kPitch, typename M, typename Finish>
FUSEDET_INLINE void correlate_strip(const M* const* lines, int64_t offset, const M* weights,
                                    const Finish& finish) {
  Vec<M> sums[kStrip] = {};
#pragma GCC unroll 1
  for (int row = 0; row < kTaps; ++row, weights += kTaps * kWidth) {
    const M* const source = lines[row] + offset;
    Vec<M> taps[kTaps];
#pragma GCC unroll 7
    for (int k = 0; k < kTaps; ++k) taps[k] = load(weights + k * kWidth);
#pragma GCC unroll 32
    for (int j = 0; j < (kStrip - 1) * kStride + kTaps; ++j) {
      const Vec<M> value = load(source + j * kPitch);
#pragma GCC unroll 7
      for (int k = 0; k < kTaps; ++k) {
        if (j >= k && (j - k) % kStride == 0 && (j - k) / kStride < kStrip)
          sums[(j - k) / kStride] += value * taps[k];
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kStrip; ++i) finish(i, sums[i]);
}

// Returns choose<taps, stride>().
template <typename Choose>
auto for_geometry(const Axis& a, const Choose& choose) {
  if (a.taps == 7) return choose.template operator()<7, 1>();
  if (a.taps == 5)
    return a.stride == 1 ? choose.template operator()<5, 1>() : choose.template operator()<5, 2>();
  return a.stride == 1 ? choose.template operator()<3, 1>() : choose.template operator()<3, 2>();
}

}  // namespace fusedet::planewise
