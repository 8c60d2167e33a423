// The CPU's algorithms for a convolution with the norms around it.
//
// Images are channels-last, of the context's type T. A filter is [outputs, rows, columns, inputs]
// in Math<T>, as is its gradient, so that mixed precision needs no copy of either.
#pragma once

#include "kernels/batch_norm.h"

namespace fusedet::convolution {

struct Axis {
  int64_t x_size, y_size, taps, stride, padding, dilation;
};

struct Shape {
  int64_t batch, inputs, outputs;
  Axis rows, columns;
};

// What is convolved: act(norm(x)), or x itself where the norm's stats are null.
struct Input {
  const void* x;
  batch_norm::Norm norm;
  batch_norm::Activation act;
};

// Prepares a filter for forward, with the scale of the norm that follows it folded in.
struct FilterParams {
  Shape shape;  // but for the images' sizes
  const void* filter;
  batch_norm::Norm folded;
  void* prepared;
};

// y = act(folded(convolve(input, filter)) + residual), where each step may be absent.
struct ForwardParams {
  Shape shape;
  Input input;
  const void* prepared;
  batch_norm::Norm folded;  // what the filter was prepared with
  const void* residual;
  batch_norm::Activation act;
  void* y;
  batch_norm::StatsParams y_stats;  // null stats: none are taken
};

struct BackwardParams {
  Shape shape;
  // The gradient of y is the dx that this describes, or its dy where the norm's stats are null.
  batch_norm::GradInputParams grad;
  Input input;
  const void* filter;
  const void* added;  // a gradient that joins dx where added_mask is set; may be null
  const uint8_t* added_mask;
  void* dx;       // may be null. Under an input norm, it is the gradient of norm(x).
  void* dfilter;  // may be null
  void* x_sums;   // [2, inputs]: the input norm's grad_sums; may be null
  void* workspace;
};

// Sizes are in elements of Math<T>. A filter is prepared for images of one type.
struct Algorithm {
  int64_t (*prepared_size)(Context, const Shape&);
  int64_t (*backward_workspace)(const Shape&);
  void (*prepare)(Context, const FilterParams&);
  void (*forward)(Context, const ForwardParams&);
  void (*backward)(Context, const BackwardParams&);
};

}  // namespace fusedet::convolution
