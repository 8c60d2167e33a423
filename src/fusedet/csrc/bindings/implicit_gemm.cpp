#include "kernels/implicit_gemm.h"

#include "bindings/convolution_call.h"

namespace fusedet::implicit_gemm {
namespace {

struct Method : convolution::DenseMethod {
  static constexpr const convolution::Algorithm& kAlgorithm = implicit_gemm::kAlgorithm;

  static void check_filter(const Tensor& filter) {
    STD_TORCH_CHECK(filter.scalar_type() == ScalarType::Float,
                    "fusedet: expected a filter in float32");
  }

  static convolution::Shape shape(const Tensor& x, const Tensor& filter, const Sizes& stride,
                                  const Sizes& padding, const Sizes& dilation) {
    STD_TORCH_CHECK(x.scalar_type() == ScalarType::BFloat16, "fusedet: expected x in bfloat16");
    return DenseMethod::shape(x, filter, stride, padding, dilation);
  }
};

constexpr auto kForward = &convolution::forward_op<Method, Sizes, Sizes, Sizes>;
constexpr auto kBackward = &convolution::backward_op<Method, Sizes, Sizes, Sizes>;

Tensor has_amx_op(const Tensor& like) {
  const Tensor result = torch::stable::new_empty(like, {}, ScalarType::Long);
  *static_cast<int64_t*>(result.data_ptr()) = has_amx();
  return result;
}

}  // namespace

FUSEDET_BIND(library) {
  library.impl("implicit_gemm_has_amx", TORCH_BOX(&has_amx_op));
  library.impl("implicit_gemm_filter", TORCH_BOX(&convolution::filter_op<Method>));
  library.impl("implicit_gemm_forward", TORCH_BOX(kForward));
  library.impl("implicit_gemm_backward", TORCH_BOX(kBackward));
}

}  // namespace fusedet::implicit_gemm
