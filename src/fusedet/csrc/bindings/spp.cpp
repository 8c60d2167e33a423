#include "kernels/spp.h"

#include <tuple>

#include "bindings/tensor.h"

namespace fusedet::spp {
namespace {

constexpr int64_t kMaxLevels = 12;

struct PoolCall : Call {
  Pyramid shape;
  Sizes y_sizes, argmax_sizes;

  PoolCall(const Tensor& like, const Sizes& input, int64_t levels) : Call(like) {
    STD_TORCH_CHECK(input.size() == 4 && input[2] > 0 && input[3] > 0,
                    "fusedet: expected images of at least one pixel");
    STD_TORCH_CHECK(
        input[2] <= kMaxSide && input[3] <= kMaxSide && input[2] * input[3] <= kMaxPixels,
        "fusedet: the images are too large");
    STD_TORCH_CHECK(1 <= levels && levels <= kMaxLevels, "fusedet: pyramid_height is out of range");
    shape = {input[0], input[1], int(input[2]), int(input[3]), int(levels)};
    y_sizes = {shape.batch, shape.channels * shape.bins()};
    argmax_sizes = {shape.batch, shape.bins(), shape.channels};
  }

  bool empty() const { return shape.batch == 0 || shape.channels == 0; }

  int32_t* argmax(const OptionalTensor& tensor) const {
    return static_cast<int32_t*>(table("argmax", tensor, argmax_sizes, ScalarType::Int));
  }
};

std::tuple<Tensor, Tensor> forward_op(const Tensor& x, int64_t levels, bool maximum) {
  const PoolCall call(x, sizes_of(x), levels);
  const Tensor y = call.allocate(call.y_sizes, call.element_type());
  const Tensor argmax = call.allocate(maximum ? call.argmax_sizes : Sizes{0}, ScalarType::Int);
  if (!call.empty()) {
    forward(call.context(), {call.shape, call.activation("x", x, sizes_of(x)), y.data_ptr(),
                             maximum ? call.argmax(argmax) : nullptr});
  }
  return {y, argmax};
}

Tensor backward_op(const Tensor& dy, const OptionalTensor& argmax, Sizes input_size,
                   int64_t levels) {
  const PoolCall call(dy, input_size, levels);
  const Tensor dx = call.allocate_image(input_size);
  if (!call.empty()) {
    backward(call.context(), {call.shape, call.table("dy", dy, call.y_sizes, call.element_type()),
                              call.argmax(argmax), dx.data_ptr()});
  }
  return dx;
}

}  // namespace

FUSEDET_BIND(library) {
  library.impl("spp_forward", TORCH_BOX(&forward_op));
  library.impl("spp_backward", TORCH_BOX(&backward_op));
}

}  // namespace fusedet::spp
