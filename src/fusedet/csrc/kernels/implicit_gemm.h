// A dense bfloat16 convolution of any geometry as matrix products, for CPUs with AMX.
#pragma once

#include "kernels/convolution.h"

namespace fusedet::implicit_gemm {

extern const convolution::Algorithm kAlgorithm;

// Without it, the products run in float32, which only tests want.
bool has_amx();

}  // namespace fusedet::implicit_gemm
