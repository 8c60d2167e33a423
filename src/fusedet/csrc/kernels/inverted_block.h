// MobileNetV2's block for inference as one kernel, on the CPU alone:
// y = act(project(hidden_act(depthwise(hidden_act(expand(x))))) + x).
//
// The 1x1 filters were prepared by im2col, and the depthwise one by planewise. In bfloat16 all
// channel counts but the outputs' are even.
#pragma once

#include "kernels/convolution.h"

namespace fusedet::inverted_block {

struct Layer {
  const void* prepared;
  batch_norm::Norm folded;
};

struct Params {
  convolution::Shape shape;  // the depthwise convolution's
  int64_t inputs, outputs;
  const void* x;
  Layer expand;  // null prepared: x goes to the depthwise convolution as it is
  Layer depthwise, project;
  batch_norm::Activation hidden_act, act;
  bool adds_input;
  void* y;
};

void infer(Context context, const Params& p);

}  // namespace fusedet::inverted_block
