#include "kernels/layer_norm.h"

#include "bindings/norm_call.h"

namespace fusedet::layer_norm {
namespace {

batch_norm::NormCall checked(const Tensor& x) {
  const batch_norm::NormCall call(x);
  STD_TORCH_CHECK(!call.empty() && x.scalar_type() != ScalarType::Half,
                  "fusedet: x cannot be empty, or float16");
  return call;
}

Tensor forward_op(const Tensor& x, double eps) {
  const auto call = checked(x);
  const Tensor invstd = call.allocate({call.shape.rows}, call.math_type());
  forward(call.context(), {call.shape, call.matrix("x", x), eps, invstd.data_ptr()});
  return invstd;
}

void backward_op(const Tensor& grad, const Tensor& y, const Tensor& invstd, const Tensor& weight) {
  const auto call = checked(grad);
  backward(call.context(), {call.shape, call.matrix("grad", grad), call.matrix("y", y),
                            call.table("invstd", invstd, {call.shape.rows}, call.math_type()),
                            call.vector("weight", weight)});
}

}  // namespace

FUSEDET_BIND(library) {
  library.impl("layer_norm_forward_", TORCH_BOX(&forward_op));
  library.impl("layer_norm_backward_", TORCH_BOX(&backward_op));
}

}  // namespace fusedet::layer_norm
