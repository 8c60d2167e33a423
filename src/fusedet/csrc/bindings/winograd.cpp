#include "kernels/winograd.h"

#include "bindings/convolution_call.h"

namespace fusedet::winograd {
namespace {

struct Method : convolution::DenseMethod {
  static constexpr const convolution::Algorithm& kAlgorithm = winograd::kAlgorithm;

  static void check_filter(const Tensor& filter) {
    const Sizes sizes = image_sizes("filter", filter);
    DenseMethod::check_filter(filter);
    STD_TORCH_CHECK(sizes[2] == 3 && sizes[3] == 3 && sizes[0] % kChannelMultiple == 0 &&
                        sizes[1] % kChannelMultiple == 0,
                    "fusedet: expected 3x3 taps, and channels in multiples of ", kChannelMultiple);
  }

  static convolution::Shape shape(const Tensor& x, const Tensor& filter) {
    check_filter(filter);
    return DenseMethod::shape(x, filter, {1, 1}, {1, 1}, {1, 1});
  }
};

}  // namespace

FUSEDET_BIND(library) {
  library.impl("winograd_filter", TORCH_BOX(&convolution::filter_op<Method>));
  library.impl("winograd_forward", TORCH_BOX(&convolution::forward_op<Method>));
  library.impl("winograd_backward", TORCH_BOX(&convolution::backward_op<Method>));
}

}  // namespace fusedet::winograd
