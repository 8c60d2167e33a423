#pragma once

#include "bindings/convolution_call.h"
#include "kernels/planewise.h"

namespace fusedet::planewise {

struct Method : convolution::DenseMethod {
  static constexpr const convolution::Algorithm& kAlgorithm = planewise::kAlgorithm;

  static void check_filter(const Tensor& filter) {
    DenseMethod::check_filter(filter);
    STD_TORCH_CHECK(filter.size(1) == 1, "fusedet: expected a depthwise filter");
  }

  static int64_t filter_inputs(const convolution::Shape&) { return 1; }

  static convolution::Shape shape(const Tensor& x, const Tensor& filter, const Sizes& stride,
                                  const Sizes& padding, const Sizes& dilation) {
    convolution::Shape shape = DenseMethod::shape(x, filter, stride, padding, dilation);
    const convolution::Axis &v = shape.rows, &h = shape.columns;
    STD_TORCH_CHECK(v.taps == h.taps && v.stride == h.stride && is_tuned(v.taps, v.stride) &&
                        v.dilation == 1 && h.dilation == 1,
                    "fusedet: planewise has no kernel for this geometry");
    shape.inputs = shape.outputs;  // which x is then held to
    return shape;
  }
};

}  // namespace fusedet::planewise
