// A depthwise convolution with the norms around it, on the CPU alone.
//
// It takes float32, float64 and bfloat16, one output for each input, no dilation, and the square
// filters of `is_tuned`. The filter is [channels, rows, columns].
#pragma once

#include "kernels/convolution.h"

namespace fusedet::planewise {

constexpr bool is_tuned(int64_t taps, int64_t stride) {
  return ((taps == 3 || taps == 5) && stride <= 2) || (taps == 7 && stride == 1);
}

extern const convolution::Algorithm kAlgorithm;

}  // namespace fusedet::planewise
