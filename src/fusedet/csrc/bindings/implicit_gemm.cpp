#include "kernels/implicit_gemm.h"

#include "bindings/convolution_call.h"

namespace fusedet::implicit_gemm {
namespace {

// The staged pixels grow with a setting's square.
constexpr int64_t kMaxSetting = 64;

struct Method {
  static constexpr const convolution::Algorithm& kAlgorithm = implicit_gemm::kAlgorithm;

  static void check_filter(const Tensor& filter) {
    STD_TORCH_CHECK(filter.scalar_type() == ScalarType::Float,
                    "fusedet: expected a filter in float32");
  }

  static convolution::Shape shape(const Tensor& x, const Tensor& filter, const Sizes& stride,
                                  const Sizes& padding, const Sizes& dilation) {
    const Sizes in = image_sizes("x", x), taps = image_sizes("filter", filter);
    STD_TORCH_CHECK(x.scalar_type() == ScalarType::BFloat16, "fusedet: expected x in bfloat16");
    STD_TORCH_CHECK(stride.size() == 2 && padding.size() == 2 && dilation.size() == 2,
                    "fusedet: stride, padding and dilation must have two entries");
    const auto axis = [&](int i) {
      STD_TORCH_CHECK(stride[i] > 0 && padding[i] >= 0 && dilation[i] > 0 &&
                          std::max({stride[i], padding[i], dilation[i]}) <= kMaxSetting,
                      "fusedet: stride, padding or dilation is out of range");
      const int64_t spare = in[2 + i] + 2 * padding[i] - dilation[i] * (taps[2 + i] - 1) - 1;
      STD_TORCH_CHECK(spare >= 0, "fusedet: the filter is larger than the padded input");
      return convolution::Axis{
          in[2 + i], spare / stride[i] + 1, taps[2 + i], stride[i], padding[i], dilation[i]};
    };
    return {in[0], in[1], taps[0], axis(0), axis(1)};
  }
};

constexpr auto kForward = &convolution::forward_op<Method, Sizes, Sizes, Sizes>;
constexpr auto kBackward = &convolution::backward_op<Method, Sizes, Sizes, Sizes>;

Tensor core_op(const Tensor& like) {
  const Tensor result = torch::stable::new_empty(like, {}, ScalarType::Long);
  *static_cast<int64_t*>(result.data_ptr()) = int64_t(core());
  return result;
}

}  // namespace

FUSEDET_BIND(library) {
  library.impl("implicit_gemm_core", TORCH_BOX(&core_op));
  library.impl("implicit_gemm_filter", TORCH_BOX(&convolution::filter_op<Method>));
  library.impl("implicit_gemm_forward", TORCH_BOX(kForward));
  library.impl("implicit_gemm_backward", TORCH_BOX(kBackward));
}

}  // namespace fusedet::implicit_gemm
