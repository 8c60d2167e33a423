// A dense bfloat16 convolution of any geometry as matrix products, on the CPU alone.
#pragma once

#include "kernels/convolution.h"

namespace fusedet::implicit_gemm {

extern const convolution::Algorithm kAlgorithm;

// The instructions that multiply bfloat16 in this build, from the slowest.
enum class Core { kPortable, kDotProducts, kTiles };

Core core();

}  // namespace fusedet::implicit_gemm
