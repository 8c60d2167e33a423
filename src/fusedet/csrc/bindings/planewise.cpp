#include "bindings/planewise_method.h"

namespace fusedet::planewise {
namespace {

constexpr auto kForward = &convolution::forward_op<Method, Sizes, Sizes, Sizes>;
constexpr auto kBackward = &convolution::backward_op<Method, Sizes, Sizes, Sizes>;

}  // namespace

FUSEDET_BIND(library) {
  library.impl("planewise_filter", TORCH_BOX(&convolution::filter_op<Method>));
  library.impl("planewise_forward", TORCH_BOX(kForward));
  library.impl("planewise_backward", TORCH_BOX(kBackward));
}

}  // namespace fusedet::planewise
