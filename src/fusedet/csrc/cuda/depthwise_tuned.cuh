// The kernels for 3x3 and 5x5. A thread computes a strip of 4 pixels for a pack of 8 output
// channels. The strips of a block lie below each other, so the rows that they share come from the
// L1 cache.
#pragma once

#include "cuda/pack.cuh"
#include "kernels/depthwise.h"

namespace fusedet::depthwise {

constexpr int kStrip = 4;
constexpr int kTilePacks = 8, kTileChannels = kTilePacks * kPackSize;
// Of the filter gradient's blocks, which also have a layer of threads for each filter row.
constexpr int kGradFilterStrips = 8;

// Enough blocks for `items`, but no more than a few waves. Kernels loop over the rest.
inline int64_t blocks_for(int64_t items, int64_t items_per_block, int64_t tiles, int waves) {
  return std::clamp<int64_t>(waves * multiprocessor_count() / tiles, 1,
                             ceil_div(items, items_per_block));
}

struct Strip {
  int64_t image;
  int row, first_column;

  __device__ Strip(int64_t index, int rows, int strips_per_row) {
    const unsigned per_image = unsigned(rows) * strips_per_row;
    image = index / per_image;
    const unsigned rest = index - image * per_image;
    row = rest % rows;
    first_column = rest / rows * kStrip;
  }
};

// The values of one pixel that output channels o to o + 7 read. In the padding they are 0.
template <typename T>
__device__ __forceinline__ Pack<T> read_pixel(const T* row, int column, int columns,
                                              int64_t channels, int64_t o, int multiplier) {
  Pack<T> pack = {};
  if (column < 0 || column >= columns) return pack;
  if (multiplier == 1) return load_pack<T, true>(row, column * channels + o, kPackSize);
  const int shift = multiplier == 2 ? 1 : multiplier == 4 ? 2 : 3;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i)
    pack.values[i] = row[column * channels + (o >> shift) + (i >> shift)];
  return pack;
}

// A tile's filters, in shared memory.
template <int kSize>
struct alignas(16) TileFilter {
  float weights[kSize * kSize][kTileChannels];

  template <typename T>
  __device__ void fill(const void* filter, int64_t outputs) {
    constexpr int kTaps = kSize * kSize;
    const int64_t first = int64_t(blockIdx.x) * kTileChannels * kTaps;
    for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < kTileChannels * kTaps;
         i += kBlockThreads) {
      const bool exists = first + i < outputs * kTaps;
      weights[i % kTaps][i / kTaps] = exists ? float(static_cast<const T*>(filter)[first + i]) : 0;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void accumulate(float (&sums)[kPackSize],
                                             const float (&values)[kPackSize], int ky,
                                             int kx) const {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i)
      sums[i] += values[i] * weights[ky * kSize + kx][threadIdx.x * kPackSize + i];
  }
};

template <typename T>
__device__ __forceinline__ void widen(const Pack<T>& pack, float (&values)[kPackSize]) {
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) values[i] = pack[i];
}

__device__ inline int64_t first_output_channel() {
  return (int64_t(blockIdx.x) * kTilePacks + threadIdx.x) * kPackSize;
}

// Calls body(strip) on this thread's share of `rows` x `columns` images.
template <typename Body>
__device__ __forceinline__ void for_each_strip(int64_t batch, int rows, int columns,
                                               const Body& body) {
  const int per_row = ceil_div(columns, kStrip);
  for (int64_t index = int64_t(blockIdx.y) * blockDim.y + threadIdx.y;
       index < batch * rows * per_row; index += int64_t(gridDim.y) * blockDim.y) {
    body(Strip(index, rows, per_row));
  }
}

inline Grid strip_grid(const Geometry& shape, int64_t rows, int64_t columns) {
  constexpr int kStrips = kBlockThreads / kTilePacks;
  const int64_t tiles = ceil_div(shape.outputs(), kTileChannels),
                strips = shape.batch * rows * ceil_div(columns, kStrip);
  return {dim3(tiles, blocks_for(strips, kStrips, tiles, 8)), dim3(kTilePacks, kStrips)};
}

template <typename T, int kSize, int kStride>
__global__ __launch_bounds__(kBlockThreads, 2) void tuned_forward_kernel(const ForwardParams p) {
  const Geometry& shape = p.shape;
  __shared__ TileFilter<kSize> filter;
  filter.template fill<T>(p.filter, shape.outputs());
  const int64_t o = first_output_channel();
  if (o >= shape.outputs()) return;
  const Pack<T> bias = p.bias ? load_pack<T, false>(p.bias, o, kPackSize) : Pack<T>{};
  for_each_strip(shape.batch, shape.rows.out, shape.columns.out, [&](const Strip& strip) {
    float sums[kStrip][kPackSize];
#pragma unroll
    for (int t = 0; t < kStrip; ++t) widen(bias, sums[t]);
#pragma unroll 1
    for (int ky = 0; ky < kSize; ++ky) {
      const int row = strip.row * kStride - shape.rows.padding + ky;
      if (row < 0 || row >= shape.rows.in) continue;
      const T* x = static_cast<const T*>(p.x) +
                   (strip.image * shape.rows.in + row) * shape.columns.in * shape.channels;
#pragma unroll
      for (int j = 0; j < (kStrip - 1) * kStride + kSize; ++j) {
        const int column = strip.first_column * kStride - shape.columns.padding + j;
        float values[kPackSize];
        widen(read_pixel(x, column, shape.columns.in, shape.channels, o, shape.multiplier), values);
#pragma unroll
        for (int t = 0; t < kStrip; ++t) {
          if (const int kx = j - t * kStride; kx >= 0 && kx < kSize)
            filter.accumulate(sums[t], values, ky, kx);
        }
      }
    }
    const int64_t pixel =
        (strip.image * shape.rows.out + strip.row) * shape.columns.out + strip.first_column;
#pragma unroll
    for (int t = 0; t < kStrip; ++t) {
      if (strip.first_column + t < shape.columns.out)
        store_pack<T, true>(p.y, (pixel + t) * shape.outputs() + o, kPackSize, pack_of<T>(sums[t]));
    }
  });
}

// Stores the gradients of the input channels that output channels o to o + 7 read.
template <typename T>
__device__ __forceinline__ void store_input_grads(T* pixel, int64_t o, int multiplier,
                                                  float (&sums)[kPackSize]) {
  if (multiplier == 1) return store_pack<T, true>(pixel, o, kPackSize, pack_of<T>(sums));
  int shift = 0;
#pragma unroll
  for (int step = 1; step < kPackSize; step *= 2) {
    if (step >= multiplier) break;
    ++shift;
#pragma unroll
    for (int i = 0; i < kPackSize; i += 2 * step) sums[i] += sums[i + step];
  }
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    if ((i & (multiplier - 1)) == 0) pixel[(o + i) >> shift] = T(sums[i]);
  }
}

// Its strips are laid over the padded row, so that which taps reach a pixel is known when
// compiling.
template <typename T, int kSize, int kStride>
__global__ __launch_bounds__(kBlockThreads,
                             2) void tuned_grad_input_kernel(const GradInputParams p) {
  const Geometry& shape = p.shape;
  __shared__ TileFilter<kSize> filter;
  filter.template fill<T>(p.filter, shape.outputs());
  const int64_t o = first_output_channel();
  if (o >= shape.outputs()) return;
  for_each_strip(
      shape.batch, shape.rows.in, shape.columns.in + shape.columns.padding,
      [&](const Strip& strip) {
        float sums[kStrip][kPackSize] = {};
        const int padded_row = strip.row + shape.rows.padding;
#pragma unroll 1
        for (int ky = padded_row % kStride; ky < kSize && ky <= padded_row; ky += kStride) {
          const int row = (padded_row - ky) / kStride;
          if (row >= shape.rows.out) continue;
          const T* dy = static_cast<const T*>(p.dy) +
                        (strip.image * shape.rows.out + row) * shape.columns.out * shape.outputs();
#pragma unroll
          for (int j = -(kSize - 1) / kStride; j < kStrip / kStride; ++j) {
            float values[kPackSize];
            widen(read_pixel(dy, strip.first_column / kStride + j, shape.columns.out,
                             shape.outputs(), o, 1),
                  values);
#pragma unroll
            for (int t = 0; t < kStrip; ++t) {
              if (const int kx = t - j * kStride; kx >= 0 && kx < kSize)
                filter.accumulate(sums[t], values, ky, kx);
            }
          }
        }
        T* dx = static_cast<T*>(p.dx) +
                (strip.image * shape.rows.in + strip.row) * shape.columns.in * shape.channels;
#pragma unroll
        for (int t = 0; t < kStrip; ++t) {
          const int column = strip.first_column + t - shape.columns.padding;
          if (column >= 0 && column < shape.columns.in)
            store_input_grads(dx + column * shape.channels, o, shape.multiplier, sums[t]);
        }
      });
}

// threadIdx.z is the filter's row. The block's sums go to workspace[blockIdx.y][tap][channel].
template <typename T, int kSize, int kStride>
__global__ __launch_bounds__(kTilePacks * kGradFilterStrips *
                             kSize) void tuned_grad_filter_kernel(const GradFilterParams p) {
  const Geometry& shape = p.shape;
  const int64_t o = first_output_channel();
  const int ky = threadIdx.z;
  float sums[kSize][kPackSize] = {};
  for_each_strip(
      o < shape.outputs() ? shape.batch : 0, shape.rows.out, shape.columns.out,
      [&](const Strip& strip) {
        const int row = strip.row * kStride - shape.rows.padding + ky;
        if (row < 0 || row >= shape.rows.in) return;
        const T* x = static_cast<const T*>(p.x) +
                     (strip.image * shape.rows.in + row) * shape.columns.in * shape.channels;
        const T* dy = static_cast<const T*>(p.dy) + (strip.image * shape.rows.out + strip.row) *
                                                        shape.columns.out * shape.outputs();
        float grads[kStrip][kPackSize];
#pragma unroll
        for (int t = 0; t < kStrip; ++t)
          widen(read_pixel(dy, strip.first_column + t, shape.columns.out, shape.outputs(), o, 1),
                grads[t]);
#pragma unroll
        for (int j = 0; j < (kStrip - 1) * kStride + kSize; ++j) {
          const int column = strip.first_column * kStride - shape.columns.padding + j;
          const Pack<T> values =
              read_pixel(x, column, shape.columns.in, shape.channels, o, shape.multiplier);
#pragma unroll
          for (int t = 0; t < kStrip; ++t) {
            const int kx = j - t * kStride;
            if (kx < 0 || kx >= kSize || strip.first_column + t >= shape.columns.out) continue;
#pragma unroll
            for (int i = 0; i < kPackSize; ++i) sums[kx][i] += grads[t][i] * values[i];
          }
        }
      });

  __shared__ float shares[kSize][kGradFilterStrips][kTileChannels];
  static_assert(kGradFilterStrips * kTilePacks == kTileChannels,
                "a layer has a thread per channel");
  const int lane = threadIdx.y * kTilePacks + threadIdx.x;
  const int64_t channel = int64_t(blockIdx.x) * kTileChannels + lane;
  float* partials =
      static_cast<float*>(p.workspace) + int64_t(blockIdx.y) * kSize * kSize * shape.outputs();
#pragma unroll
  for (int kx = 0; kx < kSize; ++kx) {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i)
      shares[ky][threadIdx.y][threadIdx.x * kPackSize + i] = sums[kx][i];
    __syncthreads();
    float sum = 0;
    for (int strip = 0; strip < kGradFilterStrips; ++strip) sum += shares[ky][strip][lane];
    if (channel < shape.outputs()) partials[(ky * kSize + kx) * shape.outputs() + channel] = sum;
    __syncthreads();
  }
}

}  // namespace fusedet::depthwise
