// Launching, without the <<<>>> syntax, so that the tests' host stand-in can compile it too.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "kernels/common.h"

namespace fusedet {

constexpr int kWarpSize = 32;
constexpr int kBlockThreads = 256;

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("fusedet: CUDA error: ") + cudaGetErrorString(status));
  }
}

inline int multiprocessor_count() {
  int device = 0, count = 0;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

struct Grid {
  dim3 blocks, threads;
};

template <typename... Parameters, typename... Arguments>
void launch(Context context, void (*kernel)(Parameters...), Grid grid, const Arguments&... args) {
  cudaLaunchConfig_t config = {};
  config.gridDim = grid.blocks;
  config.blockDim = grid.threads;
  config.stream = static_cast<cudaStream_t>(context.stream);
  check_cuda(cudaLaunchKernelEx(&config, kernel, args...));
}

// Several waves of blocks. A kernel with more work than that loops.
inline int64_t many_blocks() { return 64 * multiprocessor_count(); }

// The grid for `for_each_index`.
inline Grid index_grid(int64_t count) {
  return {dim3(std::min(ceil_div(count, kBlockThreads), many_blocks())), dim3(kBlockThreads)};
}

template <typename Body>
__device__ __forceinline__ void for_each_index(int64_t count, const Body& body) {
  const int64_t step = int64_t(gridDim.x) * blockDim.x;
  for (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += step) body(i);
}

// Calls body(T{}).
template <typename Body>
void dispatch(Context context, const Body& body) {
  dispatch_dtype<__half, __nv_bfloat16>(context.dtype, body);
}

// Calls body(T{}, std::bool_constant<aligned>{}).
template <typename Body>
void dispatch(Context context, bool aligned, const Body& body) {
  dispatch(context, [&](auto element) {
    if (aligned) {
      body(element, std::true_type{});
    } else {
      body(element, std::false_type{});
    }
  });
}

}  // namespace fusedet
