// Standardising each row of a dense [rows, channels] matrix, on the CPU alone. The kernel that
// reads the result applies the norm's weight and bias.
#pragma once

#include "kernels/batch_norm.h"

namespace fusedet::layer_norm {

struct ForwardParams {
  batch_norm::Matrix shape;
  void* x;  // is overwritten
  double eps;
  void* invstd;  // [rows], of type Math<T>
};

struct BackwardParams {
  batch_norm::Matrix shape;
  void* grad;  // of y * weight, and is overwritten with that of x
  const void* y;
  const void* invstd;
  const void* weight;
};

void forward(Context context, const ForwardParams& p);
void backward(Context context, const BackwardParams& p);

}  // namespace fusedet::layer_norm
