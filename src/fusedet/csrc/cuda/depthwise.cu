// In the tuned kernels a thread computes a strip of 4 pixels for a pack of 8 output channels.
// The strips of a block lie below each other, so the rows that they share come from the L1 cache.
// The general kernels take one value per thread.
#include "kernels/depthwise.h"

#include <algorithm>

#include "cuda/pack.cuh"

namespace fusedet::depthwise {
namespace {

constexpr int kStrip = 4;
constexpr int kTilePacks = 8, kTileChannels = kTilePacks * kPackSize;
// Of the filter gradient's blocks, which also have a layer of threads for each filter row.
constexpr int kGradFilterStrips = 8;

// Calls body(T{}, size, stride) if a tuned kernel fits.
template <typename Body>
bool dispatch_tuned(Context context, const Geometry& shape,
                    std::initializer_list<const void*> tensors, const Body& body) {
  if (!packs_aligned(shape.outputs(), tensors) || kPackSize % shape.multiplier != 0) return false;
  bool tuned = false;
  dispatch(context, [&](auto element) {
    if constexpr (!std::is_same_v<decltype(element), double>) {
      tuned = depthwise::dispatch_tuned(
          shape, [&](auto size, auto stride) { body(element, size, stride); });
    }
  });
  return tuned;
}

// Enough blocks for `items`, but no more than a few waves. Kernels loop over the rest.
int64_t blocks_for(int64_t items, int64_t items_per_block, int64_t tiles, int waves) {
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

__device__ int64_t first_output_channel() {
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

Grid strip_grid(const Geometry& shape, int64_t rows, int64_t columns) {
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

// A place in a channels-last tensor.
struct Place {
  int64_t image, row, column, channel;

  __device__ Place(int64_t index, int64_t rows, int64_t columns, int64_t channels)
      : image(index / channels / columns / rows),
        row(index / channels / columns % rows),
        column(index / channels % columns),
        channel(index % channels) {}
};

// The input that tap k of `output` reads, or -1 in the padding.
__device__ int64_t input_of(const Axis& axis, int64_t output, int k) {
  const int64_t input = output * axis.stride - axis.padding + int64_t(k) * axis.dilation;
  return input >= 0 && input < axis.in ? input : -1;
}

// The output whose tap k reads `input`, or -1 if there is none.
__device__ int64_t output_of(const Axis& axis, int64_t input, int k) {
  const int64_t scaled = input + axis.padding - int64_t(k) * axis.dilation;
  return scaled >= 0 && scaled % axis.stride == 0 && scaled / axis.stride < axis.out
             ? scaled / axis.stride
             : -1;
}

// What a tap of the output at `place` reads of x.
template <typename T>
__device__ Math<T> tap_input(const Geometry& shape, const void* x, const Place& place, int tap) {
  const int64_t row = input_of(shape.rows, place.row, tap / shape.columns.taps);
  const int64_t column = input_of(shape.columns, place.column, tap % shape.columns.taps);
  if (row < 0 || column < 0) return 0;
  const int64_t pixel = (place.image * shape.rows.in + row) * shape.columns.in + column;
  return element<T>(x, pixel * shape.channels + place.channel / shape.multiplier);
}

FUSEDET_INLINE int64_t output_pixels(const Geometry& shape) {
  return shape.batch * shape.rows.out * shape.columns.out;
}

FUSEDET_INLINE int64_t input_size(const Geometry& shape) {
  return shape.batch * shape.rows.in * shape.columns.in * shape.channels;
}

template <typename T>
__global__ void general_forward_kernel(const ForwardParams p) {
  const Geometry& shape = p.shape;
  for_each_index(output_pixels(shape) * shape.outputs(), [&](int64_t index) {
    const Place place(index, shape.rows.out, shape.columns.out, shape.outputs());
    Math<T> sum = p.bias ? element<T>(p.bias, place.channel) : 0;
    for (int tap = 0; tap < shape.taps(); ++tap) {
      sum += tap_input<T>(shape, p.x, place, tap) *
             element<T>(p.filter, place.channel * shape.taps() + tap);
    }
    static_cast<T*>(p.y)[index] = T(sum);
  });
}

template <typename T>
__global__ void general_grad_input_kernel(const GradInputParams p) {
  const Geometry& shape = p.shape;
  for_each_index(input_size(shape), [&](int64_t index) {
    const Place place(index, shape.rows.in, shape.columns.in, shape.channels);
    Math<T> sum = 0;
    for (int tap = 0; tap < shape.taps(); ++tap) {
      const int64_t row = output_of(shape.rows, place.row, tap / shape.columns.taps);
      const int64_t column = output_of(shape.columns, place.column, tap % shape.columns.taps);
      if (row < 0 || column < 0) continue;
      const int64_t pixel = (place.image * shape.rows.out + row) * shape.columns.out + column;
      for (int64_t o = place.channel * shape.multiplier; o < (place.channel + 1) * shape.multiplier;
           ++o) {
        sum += element<T>(p.dy, pixel * shape.outputs() + o) *
               element<T>(p.filter, o * shape.taps() + tap);
      }
    }
    static_cast<T*>(p.dx)[index] = T(sum);
  });
}

// In the two kernels below, x runs over a [taps, outputs] table and y over what is summed.
constexpr int kSummingLanes = kBlockThreads / kWarpSize;

Grid table_grid(const Geometry& shape, int64_t blocks_down) {
  return {dim3(ceil_div(shape.taps() * shape.outputs(), kWarpSize), blocks_down),
          dim3(kWarpSize, kSummingLanes)};
}

// The sum down the block, in a fixed order.
__device__ double sum_over_lanes(double value) {
  __shared__ double shares[kSummingLanes][kWarpSize];
  shares[threadIdx.y][threadIdx.x] = value;
  __syncthreads();
  double sum = 0;
  for (int lane = 0; lane < kSummingLanes; ++lane) sum += shares[lane][threadIdx.x];
  return sum;
}

template <typename T>
__global__ void general_grad_filter_kernel(const GradFilterParams p) {
  const Geometry& shape = p.shape;
  const int64_t entry = int64_t(blockIdx.x) * kWarpSize + threadIdx.x,
                table = shape.taps() * shape.outputs();
  const int64_t pixels = entry < table ? output_pixels(shape) : 0;
  Math<T> share = 0;
  for (int64_t pixel = int64_t(blockIdx.y) * kSummingLanes + threadIdx.y; pixel < pixels;
       pixel += int64_t(gridDim.y) * kSummingLanes) {
    const int64_t index = pixel * shape.outputs() + entry % shape.outputs();
    const Place place(index, shape.rows.out, shape.columns.out, shape.outputs());
    share += element<T>(p.dy, index) * tap_input<T>(shape, p.x, place, entry / shape.outputs());
  }
  const double sum = sum_over_lanes(share);
  if (threadIdx.y == 0 && entry < table)
    static_cast<Math<T>*>(p.workspace)[blockIdx.y * table + entry] = Math<T>(sum);
}

template <typename T>
__global__ void finish_grad_filter_kernel(const GradFilterParams p, int blocks) {
  const Geometry& shape = p.shape;
  const int64_t entry = int64_t(blockIdx.x) * kWarpSize + threadIdx.x,
                table = shape.taps() * shape.outputs();
  double share = 0;
  for (int block = threadIdx.y; block < blocks && entry < table; block += kSummingLanes) {
    share += static_cast<const Math<T>*>(p.workspace)[block * table + entry];
  }
  const double sum = sum_over_lanes(share);
  if (threadIdx.y == 0 && entry < table) {
    static_cast<T*>(p.dfilter)[entry % shape.outputs() * shape.taps() + entry / shape.outputs()] =
        T(Math<T>(sum));
  }
}

// How many partial sums each tap gets.
int64_t grad_filter_blocks(const Geometry& shape) {
  const int64_t tiles = ceil_div(shape.outputs(), kTileChannels);
  return blocks_for(output_pixels(shape), 2 * kGradFilterStrips * kStrip, tiles, 4);
}

}  // namespace

int64_t workspace_size(const Geometry& shape) {
  return grad_filter_blocks(shape) * shape.taps() * shape.outputs();
}

void forward(Context context, const ForwardParams& p) {
  const Geometry& shape = p.shape;
  const bool tuned =
      dispatch_tuned(context, shape, {p.x, p.y}, [&](auto element, auto size, auto stride) {
        const auto kernel =
            tuned_forward_kernel<decltype(element), decltype(size)::value, decltype(stride)::value>;
        launch(context, kernel, strip_grid(shape, shape.rows.out, shape.columns.out), p);
      });
  if (tuned) return;
  dispatch(context, [&](auto element) {
    launch(context, general_forward_kernel<decltype(element)>,
           index_grid(output_pixels(shape) * shape.outputs()), p);
  });
}

void grad_input(Context context, const GradInputParams& p) {
  const Geometry& shape = p.shape;
  const bool tuned =
      dispatch_tuned(context, shape, {p.dy, p.dx}, [&](auto element, auto size, auto stride) {
        const auto kernel = tuned_grad_input_kernel<decltype(element), decltype(size)::value,
                                                    decltype(stride)::value>;
        launch(context, kernel,
               strip_grid(shape, shape.rows.in, shape.columns.in + shape.columns.padding), p);
      });
  if (tuned) return;
  dispatch(context, [&](auto element) {
    launch(context, general_grad_input_kernel<decltype(element)>, index_grid(input_size(shape)), p);
  });
}

void grad_filter(Context context, const GradFilterParams& p) {
  const Geometry& shape = p.shape;
  const int blocks = grad_filter_blocks(shape);
  const bool tuned =
      dispatch_tuned(context, shape, {p.dy, p.x}, [&](auto element, auto size, auto stride) {
        const auto kernel = tuned_grad_filter_kernel<decltype(element), decltype(size)::value,
                                                     decltype(stride)::value>;
        const dim3 tiles(ceil_div(shape.outputs(), kTileChannels), blocks);
        launch(context, kernel, {tiles, dim3(kTilePacks, kGradFilterStrips, decltype(size)::value)},
               p);
      });
  dispatch(context, [&](auto element) {
    using T = decltype(element);
    if (!tuned) launch(context, general_grad_filter_kernel<T>, table_grid(shape, blocks), p);
    launch(context, finish_grad_filter_kernel<T>, table_grid(shape, 1), p, blocks);
  });
}

}  // namespace fusedet::depthwise
