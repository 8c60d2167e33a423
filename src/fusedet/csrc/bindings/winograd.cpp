#include "kernels/winograd.h"

#include "bindings/convolution_call.h"

namespace fusedet::winograd {
namespace {

struct Method {
  static constexpr const convolution::Algorithm& kAlgorithm = winograd::kAlgorithm;

  static void check_filter(const Tensor& filter) {
    const Sizes sizes = image_sizes("filter", filter);
    STD_TORCH_CHECK(filter.scalar_type() == Call(filter).math_type(),
                    "fusedet: expected a filter in float32 or float64");
    STD_TORCH_CHECK(sizes[2] == 3 && sizes[3] == 3 && sizes[0] % kChannelMultiple == 0 &&
                        sizes[1] % kChannelMultiple == 0,
                    "fusedet: expected 3x3 taps, and channels in multiples of ", kChannelMultiple);
  }

  static convolution::Shape shape(const Tensor& x, const Tensor& filter) {
    const Sizes in = image_sizes("x", x);
    check_filter(filter);
    STD_TORCH_CHECK(x.scalar_type() != ScalarType::Half, "fusedet: x cannot be float16");
    return {in[0], in[1], filter.size(0), {in[2], in[2], 3, 1, 1, 1}, {in[3], in[3], 3, 1, 1, 1}};
  }
};

}  // namespace

FUSEDET_BIND(library) {
  library.impl("winograd_filter", TORCH_BOX(&convolution::filter_op<Method>));
  library.impl("winograd_forward", TORCH_BOX(&convolution::forward_op<Method>));
  library.impl("winograd_backward", TORCH_BOX(&convolution::backward_op<Method>));
}

}  // namespace fusedet::winograd
