// A 1x1 convolution of stride 1 as matrix products, on the CPU alone.
//
// x is [pixels, inputs], the filter [outputs, inputs] and y [pixels, outputs], of any sizes.
#pragma once

#include "kernels/batch_norm.h"

namespace fusedet::pointwise {

struct Shape {
  int64_t pixels, inputs, outputs;
};

struct ForwardParams {
  Shape shape;
  const void* x;
  const void* filter;
  void* y;
};

// y = act(norm(x matrix) + residual)
struct InferParams {
  Shape shape;
  const void* x;
  const void* matrix;  // the filter transposed, in rows of matrix_pitch(outputs) values
  batch_norm::Norm norm;
  const void* residual;  // may be null
  batch_norm::Activation act;
  void* y;
};

struct BackwardParams {
  Shape shape;
  const void* x;
  const void* filter;
  const void* dy;
  void* dx;         // may be null
  void* dfilter;    // may be null
  void* workspace;  // workspace_size() values, if there is a dfilter
};

int64_t workspace_size(Shape shape);
void forward(Context context, const ForwardParams& p);
int64_t matrix_pitch(int64_t outputs);
void infer(Context context, const InferParams& p);
void backward(Context context, const BackwardParams& p);

}  // namespace fusedet::pointwise
