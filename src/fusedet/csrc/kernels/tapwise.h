// The gradients of a dense convolution as matrix products tap by tap, on the CPU alone.
//
// Unlike oneDNN's, they need the filter in no other layout. Tensors are as in convolution.h, in
// float32 or float64, and the inputs are a multiple of kChannelMultiple.
#pragma once

#include "kernels/convolution.h"

namespace fusedet::tapwise {

constexpr int64_t kChannelMultiple = 16;

using convolution::Axis;

struct Params {
  int64_t batch, inputs, outputs;
  Axis rows, columns;
  const void* x;
  const void* filter;
  const void* dy;
  void* dx;       // may be null
  void* dfilter;  // may be null
};

void backward(Context context, const Params& p);

}  // namespace fusedet::tapwise
