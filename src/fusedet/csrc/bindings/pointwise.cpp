#include "kernels/pointwise.h"

#include <tuple>

#include "bindings/norm_call.h"

namespace fusedet::pointwise {
namespace {

struct PointwiseCall : Call {
  Sizes x_sizes, filter_sizes, y_sizes;
  Shape shape;

  PointwiseCall(const Tensor& x, const Tensor& filter)
      : Call(x),
        x_sizes(image_sizes("x", x)),
        filter_sizes{image_sizes("filter", filter)[0], x_sizes[1], 1, 1},
        y_sizes{x_sizes[0], filter_sizes[0], x_sizes[2], x_sizes[3]},
        shape{x_sizes[0] * x_sizes[2] * x_sizes[3], x_sizes[1], filter_sizes[0]} {
    STD_TORCH_CHECK(element_type() == math_type(), "fusedet: expected float32 or float64");
    STD_TORCH_CHECK(x.numel() > 0 && filter.numel() > 0, "fusedet: expected pixels and channels");
  }
};

Tensor forward_op(const Tensor& x, const Tensor& filter) {
  const PointwiseCall call(x, filter);
  const Tensor y = call.allocate_image(call.y_sizes);
  forward(call.context(), {call.shape, call.activation("x", x, call.x_sizes),
                           call.activation("filter", filter, call.filter_sizes), y.data_ptr()});
  return y;
}

Tensor infer_op(const Tensor& x, const Tensor& filter, const Tensor& matrix, const Tensor& stats,
                const OptionalTensor& weight, const OptionalTensor& bias,
                const OptionalTensor& residual, int64_t act) {
  const PointwiseCall call(x, filter);
  const batch_norm::NormCall output(x, call.y_sizes);
  const Sizes matrix_sizes = {call.shape.inputs, matrix_pitch(call.shape.outputs)};
  const Tensor y = call.allocate_image(call.y_sizes);
  call.activation("filter", filter, call.filter_sizes);
  infer(call.context(), {call.shape, call.activation("x", x, call.x_sizes),
                         call.table("matrix", matrix, matrix_sizes, call.math_type()),
                         output.norm(stats, weight, bias), output.matrix("residual", residual),
                         batch_norm::activation_of(act), y.data_ptr()});
  return y;
}

std::tuple<Tensor, Tensor> backward_op(const Tensor& x, const Tensor& filter, const Tensor& dy,
                                       bool with_dx, bool with_dfilter) {
  const PointwiseCall call(x, filter);
  const Tensor dx = call.allocate_if(with_dx, call.x_sizes),
               dfilter = call.allocate_if(with_dfilter, call.filter_sizes),
               workspace = call.allocate_if(with_dfilter, {workspace_size(call.shape)});
  backward(call.context(), {call.shape, call.activation("x", x, call.x_sizes),
                            call.activation("filter", filter, call.filter_sizes),
                            call.activation("dy", dy, call.y_sizes), memory_of(dx),
                            memory_of(dfilter), memory_of(workspace)});
  return {dx, dfilter};
}

}  // namespace

FUSEDET_BIND(library) {
  library.impl("pointwise_forward", TORCH_BOX(&forward_op));
  library.impl("pointwise_infer", TORCH_BOX(&infer_op));
  library.impl("pointwise_backward", TORCH_BOX(&backward_op));
}

}  // namespace fusedet::pointwise
