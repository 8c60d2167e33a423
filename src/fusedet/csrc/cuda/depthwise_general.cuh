// The kernels for any geometry, which take one value per thread.
#pragma once

#include "cuda/pack.cuh"
#include "kernels/depthwise.h"

namespace fusedet::depthwise {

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
__device__ inline int64_t input_of(const Axis& axis, int64_t output, int k) {
  const int64_t input = output * axis.stride - axis.padding + int64_t(k) * axis.dilation;
  return input >= 0 && input < axis.in ? input : -1;
}

// The output whose tap k reads `input`, or -1 if there is none.
__device__ inline int64_t output_of(const Axis& axis, int64_t input, int k) {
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

inline Grid table_grid(const Geometry& shape, int64_t blocks_down) {
  return {dim3(ceil_div(shape.taps() * shape.outputs(), kWarpSize), blocks_down),
          dim3(kWarpSize, kSummingLanes)};
}

// The sum down the block, in a fixed order.
__device__ inline double sum_over_lanes(double value) {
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

}  // namespace fusedet::depthwise
