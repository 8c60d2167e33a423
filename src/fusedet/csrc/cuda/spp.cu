// Forward has a block for each window of every level. An image's blocks run side by side, so all
// but one of its levels come from the L2 cache. Backward gathers, so each gradient is written once.
#include "kernels/spp.h"

#include <algorithm>
#include <cmath>

#include "cuda/pack.cuh"

namespace fusedet::spp {
namespace {

constexpr int kTilePacks = 8, kTileChannels = kTilePacks * kPackSize;
constexpr int kPixelLanes = kBlockThreads / kTilePacks;
// The pixels of a row that one thread of backward writes.
constexpr int kStrip = 8;

// The maximum or the sum of some of a window's pixels.
template <typename M, bool kMax>
struct Pooled {
  M value;
  int32_t pixel;

  static __device__ Pooled start(int first_pixel) {
    return {kMax ? M(-INFINITY) : M(0), first_pixel};
  }

  // For a pixel that comes after all those so far.
  __device__ __forceinline__ void add(M other, int32_t other_pixel) {
    if constexpr (!kMax) {
      value += other;
    } else if (exceeds(other, value)) {
      *this = {other, other_pixel};
    }
  }

  // For pixels in any order: the first maximum wins, or the last NaN.
  __device__ void merge(const Pooled& other) {
    const bool both_nan = value != value && other.value != other.value;
    if (kMax && (other.value == value || both_nan)) {
      pixel = both_nan ? max(pixel, other.pixel) : min(pixel, other.pixel);
    } else {
      add(other.value, other.pixel);
    }
  }
};

FUSEDET_INLINE int64_t forward_tasks(const Pyramid& shape) {
  return shape.batch * shape.bins() * ceil_div(shape.channels, kTileChannels);
}

template <typename T, bool kAligned, bool kMax>
__global__ __launch_bounds__(kBlockThreads) void forward_kernel(const ForwardParams p) {
  using Share = Pooled<Math<T>, kMax>;
  __shared__ Share shares[kPixelLanes][kTileChannels];
  const Pyramid& shape = p.shape;
  const int64_t tiles = ceil_div(shape.channels, kTileChannels);
  for (int64_t task = blockIdx.x; task < forward_tasks(shape); task += gridDim.x) {
    const int64_t tile = task % tiles * kTileChannels, bin = task / tiles % shape.bins(),
                  image = task / tiles / shape.bins();
    int level = 0;
    while (bins_before(level + 1) <= bin) ++level;
    const int cell = bin - bins_before(level), i = cell >> level, j = cell - (i << level);
    const Windows down(shape.rows, level), across(shape.columns, level);
    const int width = across.length(j), pixels = down.length(i) * width;
    const int corner = down.begin(i) * shape.columns + across.begin(j);

    const int64_t c = tile + threadIdx.x * kPackSize;
    const int count = pack_count(shape.channels, c);
    Share own[kPackSize];
#pragma unroll
    for (int k = 0; k < kPackSize; ++k) own[k] = Share::start(corner);
#pragma unroll 4
    for (unsigned n = threadIdx.y; n < unsigned(count ? pixels : 0); n += kPixelLanes) {
      const int pixel = corner + n / width * shape.columns + n % width;
      const Pack<T> values = load_pack<T, kAligned>(
          p.x, (image * shape.rows * shape.columns + pixel) * shape.channels + c, count);
#pragma unroll
      for (int k = 0; k < kPackSize; ++k) own[k].add(values[k], pixel);
    }
#pragma unroll
    for (int k = 0; k < kPackSize; ++k) shares[threadIdx.y][threadIdx.x * kPackSize + k] = own[k];
    __syncthreads();

    const int lane = threadIdx.y * kTilePacks + threadIdx.x;
    if (lane < kTileChannels && tile + lane < shape.channels) {
      Share total = shares[0][lane];
      for (int other = 1; other < kPixelLanes; ++other) total.merge(shares[other][lane]);
      const Math<T> pooled = pixels == 0 ? 0 : kMax ? total.value : total.value / pixels;
      static_cast<T*>(p.y)[shape.y_index(image, level, cell, tile + lane)] = T(pooled);
      if (kMax)
        p.argmax[shape.argmax_index(image, level, cell, tile + lane)] = pixels ? total.pixel : -1;
    }
    __syncthreads();
  }
}

FUSEDET_INLINE int64_t backward_tasks(const Pyramid& shape) {
  return shape.batch * shape.rows * ceil_div(shape.columns, kStrip) *
         ceil_div(shape.channels, kPackSize);
}

template <typename T, bool kAligned>
__global__ __launch_bounds__(kBlockThreads) void backward_kernel(const BackwardParams p) {
  using M = Math<T>;
  const Pyramid& shape = p.shape;
  const int64_t packs = ceil_div(shape.channels, kPackSize),
                strips = ceil_div(shape.columns, kStrip);
  for_each_index(backward_tasks(shape), [&](int64_t task) {
    const int64_t c = task % packs * kPackSize, image = task / packs / strips / shape.rows;
    const int first = task / packs % strips * kStrip, row = task / packs / strips % shape.rows;
    const int last = min(first + kStrip, shape.columns) - 1, count = pack_count(shape.channels, c);
    const int first_pixel = row * shape.columns + first;
    M sums[kStrip][kPackSize] = {};
    for (int level = 0; level < shape.levels; ++level) {
      const Windows down(shape.rows, level), across(shape.columns, level);
      const int i = down.containing(row), last_window = across.containing(last);
      for (int j = across.containing(first); j <= last_window; ++j) {
        const int cell = (i << level) + j, pixels = down.length(i) * across.length(j);
#pragma unroll
        for (int k = 0; k < kPackSize; ++k) {
          if (k >= count) break;
          M grad = element<T>(p.dy, shape.y_index(image, level, cell, c + k));
          // The strip's pixels from `begin` to `end` receive it.
          int begin = across.begin(j) - first, end = across.begin(j + 1) - first;
          if (p.argmax) {
            begin = p.argmax[shape.argmax_index(image, level, cell, c + k)] - first_pixel;
            end = begin + 1;
          } else {
            grad /= pixels;
          }
#pragma unroll
          for (int t = 0; t < kStrip; ++t) sums[t][k] += t >= begin && t < end ? grad : M(0);
        }
      }
    }
    const int64_t offset = (image * shape.rows * shape.columns + first_pixel) * shape.channels + c;
#pragma unroll
    for (int t = 0; t < kStrip; ++t) {
      if (first + t <= last)
        store_pack<T, kAligned>(p.dx, offset + t * shape.channels, count, pack_of<T>(sums[t]));
    }
  });
}

}  // namespace

void forward(Context context, const ForwardParams& p) {
  dispatch(context, packs_aligned(p.shape.channels, {p.x}), [&](auto element, auto aligned) {
    using T = decltype(element);
    constexpr bool kAligned = decltype(aligned)::value;
    const auto kernel =
        p.argmax ? forward_kernel<T, kAligned, true> : forward_kernel<T, kAligned, false>;
    launch(context, kernel,
           {dim3(std::min(forward_tasks(p.shape), many_blocks())), dim3(kTilePacks, kPixelLanes)},
           p);
  });
}

void backward(Context context, const BackwardParams& p) {
  dispatch(context, packs_aligned(p.shape.channels, {p.dx}), [&](auto element, auto aligned) {
    launch(context, backward_kernel<decltype(element), decltype(aligned)::value>,
           index_grid(backward_tasks(p.shape)), p);
  });
}

}  // namespace fusedet::spp
