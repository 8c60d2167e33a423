// 3x3 convolution with stride 1 and padding 1 by Winograd's F(4x4, 3x3), on the CPU alone.
//
// It takes float32, float64 and bfloat16, and channel counts that are multiples of
// kChannelMultiple.
#pragma once

#include "kernels/convolution.h"

namespace fusedet::winograd {

constexpr int64_t kChannelMultiple = 16;

extern const convolution::Algorithm kAlgorithm;

}  // namespace fusedet::winograd
