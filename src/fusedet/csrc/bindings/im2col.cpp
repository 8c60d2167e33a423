#include "kernels/im2col.h"

#include "bindings/convolution_call.h"

namespace fusedet::im2col {
namespace {

struct Method : convolution::DenseMethod {
  static constexpr const convolution::Algorithm& kAlgorithm = im2col::kAlgorithm;
  static constexpr auto kLastActivation = batch_norm::Activation::kGelu;
};

constexpr auto kForward = &convolution::forward_op<Method, Sizes, Sizes, Sizes>;
constexpr auto kBackward = &convolution::backward_op<Method, Sizes, Sizes, Sizes>;

}  // namespace

FUSEDET_BIND(library) {
  library.impl("im2col_filter", TORCH_BOX(&convolution::filter_op<Method>));
  library.impl("im2col_forward", TORCH_BOX(kForward));
  library.impl("im2col_backward", TORCH_BOX(kBackward));
}

}  // namespace fusedet::im2col
