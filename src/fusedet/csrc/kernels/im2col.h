// Any convolution without groups as matrix products, on the CPU alone. The pixels under the filter
// are gathered for a few rows at a time, which stay in the cache.
//
// It takes float32, float64 and bfloat16, and GELU as its input's activation too.
#pragma once

#include "kernels/convolution.h"

namespace fusedet::im2col {

extern const convolution::Algorithm kAlgorithm;

}  // namespace fusedet::im2col
