// Finding a block's highest keys without sorting them.
#pragma once

#include "cuda/launch.cuh"
#include "kernels/boxes.h"

namespace fusedet {

constexpr int kDigitBits = 8, kBins = 1 << kDigitBits;

// The `count` keys from `lowest` up.
struct Selection {
  Key lowest;
  int count;
};

// One bin of a histogram, with the keys in the bins above it and in itself.
struct Bin {
  int digit, above, within;
};

// A warp finds the bin that holds the key of this rank from the top, which is at least 1. With
// fewer keys than that, it is bin 0. One lane writes the result.
__device__ __forceinline__ void find_bin(const int* bins, int rank, Bin& result) {
  constexpr int kBinsPerLane = kBins / kWarpSize;
  const int lane = threadIdx.x, first = lane * kBinsPerLane;
  int own = 0;
  for (int i = 0; i < kBinsPerLane; ++i) own += bins[first + i];
  int from_here = own;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int further = __shfl_down_sync(~0u, from_here, distance);
    if (lane + distance < kWarpSize) from_here += further;
  }
  int above = from_here - own, digit = first + kBinsPerLane - 1;
  if (above >= rank || (from_here < rank && lane > 0)) return;
  for (; digit > first && above + bins[digit] < rank; --digit) above += bins[digit];
  result = {digit, above, bins[digit]};
}

// Selects the `wanted` highest keys, or all if there are fewer, digit by digit from the top.
// for_each_key(body) calls body with this thread's keys, and no two of the block's are equal. All
// of its threads, at least kBins, have to take part. The atomics only count, so their order cannot
// matter.
template <typename ForEachKey>
__device__ __forceinline__ Selection select_highest(int wanted, const ForEachKey& for_each_key) {
  __shared__ int bins[kBins];
  __shared__ Bin split;
  Key prefix = 0, known_bits = 0;
  for (int shift = 64 - kDigitBits, above = 0;; shift -= kDigitBits) {
    if (threadIdx.x < kBins) bins[threadIdx.x] = 0;
    __syncthreads();
    for_each_key([&](Key key) {
      if ((key & known_bits) == prefix) atomicAdd(&bins[key >> shift & (kBins - 1)], 1);
    });
    __syncthreads();
    if (threadIdx.x < kWarpSize) find_bin(bins, wanted - above, split);
    __syncthreads();
    prefix |= Key(split.digit) << shift;
    known_bits |= Key(kBins - 1) << shift;
    above += split.above;
    // A bin that is wanted whole ends the search, at the latest when it holds one key.
    if (above + split.within <= wanted) return {prefix, above + split.within};
  }
}

}  // namespace fusedet
