// Combining the values of neighbouring threads. Every thread has to take part, and gets the result.
#pragma once

#include "cuda/launch.cuh"

namespace fusedet {

template <int kLanes, typename V, typename Combine>
__device__ __forceinline__ V across_lanes(V value, const Combine& combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

// Over a block of kThreads in x.
template <int kThreads = kBlockThreads, typename V>
__device__ __forceinline__ V block_max(V value) {
  __shared__ V of_warps[kThreads / kWarpSize];
  const auto higher = [](V a, V b) { return b > a ? b : a; };
  value = across_lanes<kWarpSize>(value, higher);
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  for (const V other : of_warps) value = higher(value, other);
  __syncthreads();  // The next call overwrites them.
  return value;
}

}  // namespace fusedet
