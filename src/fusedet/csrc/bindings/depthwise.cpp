#include "kernels/depthwise.h"

#include "bindings/tensor.h"

namespace fusedet::depthwise {
namespace {

Axis axis_of(int dim, const Sizes& input, const Sizes& filter, const Sizes& stride,
             const Sizes& padding, const Sizes& dilation) {
  STD_TORCH_CHECK(input.size() == 4 && filter.size() == 4 && stride.size() == 2 &&
                      padding.size() == 2 && dilation.size() == 2,
                  "fusedet: expected tensors of rank 4 and settings for 2 axes");
  const int64_t in = input[2 + dim], taps = filter[2 + dim];
  const int64_t spare = in + 2 * padding[dim] - dilation[dim] * (taps - 1) - 1;
  STD_TORCH_CHECK(
      in > 0 && taps > 0 && stride[dim] > 0 && padding[dim] >= 0 && dilation[dim] > 0 && spare >= 0,
      "fusedet: the filter does not fit the input");
  STD_TORCH_CHECK(
      in + 2 * padding[dim] <= kMaxSide && stride[dim] <= kMaxSide && dilation[dim] <= kMaxSide,
      "fusedet: the padded input is too large");
  return {in,
          spare / stride[dim] + 1,
          int(taps),
          int(stride[dim]),
          int(padding[dim]),
          int(dilation[dim])};
}

struct DepthwiseCall : Call {
  Sizes x_sizes, filter_sizes, y_sizes;
  Geometry shape;

  DepthwiseCall(const Tensor& like, Sizes input, Sizes filter, const Sizes& stride,
                const Sizes& padding, const Sizes& dilation)
      : Call(like), x_sizes(input), filter_sizes(filter) {
    const Axis rows = axis_of(0, input, filter, stride, padding, dilation),
               columns = axis_of(1, input, filter, stride, padding, dilation);
    STD_TORCH_CHECK(input[1] > 0 && filter[0] > 0 && filter[0] % input[1] == 0 && filter[1] == 1,
                    "fusedet: the filter is not depthwise");
    STD_TORCH_CHECK((rows.in + 2 * rows.padding) * (columns.in + 2 * columns.padding) <= kMaxPixels,
                    "fusedet: the padded input is too large");
    shape = {input[0], input[1], int(filter[0] / input[1]), rows, columns};
    y_sizes = {input[0], filter[0], rows.out, columns.out};
  }

  void* filter(const Tensor& tensor) const {
    return table("filter", tensor, filter_sizes, element_type());
  }
};

Tensor forward_op(const Tensor& x, const Tensor& filter, const OptionalTensor& bias, Sizes stride,
                  Sizes padding, Sizes dilation) {
  const DepthwiseCall call(x, sizes_of(x), sizes_of(filter), stride, padding, dilation);
  const Tensor y = call.allocate_image(call.y_sizes);
  if (call.shape.batch == 0) return y;
  forward(call.context(),
          {call.shape, call.activation("x", x, call.x_sizes), call.filter(filter),
           call.table("bias", bias, {call.shape.outputs()}, call.element_type()), y.data_ptr()});
  return y;
}

Tensor grad_input_op(const Tensor& dy, const Tensor& filter, Sizes input_size, Sizes stride,
                     Sizes padding, Sizes dilation) {
  const DepthwiseCall call(dy, input_size, sizes_of(filter), stride, padding, dilation);
  const Tensor dx = call.allocate_image(input_size);
  if (call.shape.batch == 0) return dx;
  grad_input(call.context(), {call.shape, call.activation("dy", dy, call.y_sizes),
                              call.filter(filter), dx.data_ptr()});
  return dx;
}

Tensor grad_filter_op(const Tensor& dy, const Tensor& x, Sizes filter_size, Sizes stride,
                      Sizes padding, Sizes dilation) {
  const DepthwiseCall call(dy, sizes_of(x), filter_size, stride, padding, dilation);
  Tensor dfilter = call.allocate(filter_size, call.element_type());
  if (call.shape.batch == 0) return torch::stable::zero_(dfilter);
  const Tensor workspace = call.allocate({workspace_size(call.shape)}, call.math_type());
  grad_filter(call.context(),
              {call.shape, call.activation("dy", dy, call.y_sizes),
               call.activation("x", x, call.x_sizes), workspace.data_ptr(), dfilter.data_ptr()});
  return dfilter;
}

}  // namespace

FUSEDET_BIND(library) {
  library.impl("depthwise_forward", TORCH_BOX(&forward_op));
  library.impl("depthwise_grad_input", TORCH_BOX(&grad_input_op));
  library.impl("depthwise_grad_filter", TORCH_BOX(&grad_filter_op));
}

}  // namespace fusedet::depthwise
