#include <tuple>

#include "bindings/norm_call.h"

namespace fusedet::batch_norm {
namespace {

Tensor stats_op(const Tensor& x, const OptionalTensor& running_mean,
                const OptionalTensor& running_var, double momentum, double eps) {
  const NormCall call(x);
  STD_TORCH_CHECK(!call.empty(), "fusedet: an empty tensor has no statistics");
  const Tensor result = call.allocate({2, call.shape.channels}, call.math_type());
  const Tensor workspace = call.workspace();
  StatsParams p = call.stats_params(result.data_ptr(), running_mean, running_var, momentum, eps);
  p.x = call.matrix("x", x);
  p.workspace = workspace.mutable_data_ptr<double>();
  stats(call.context(), p);
  return result;
}

Tensor frozen_stats_op(const Tensor& like, const Tensor& running_mean, const Tensor& running_var,
                       double eps) {
  const int64_t channels = running_mean.numel();
  const NormCall call(like, {1, channels});
  const Tensor result = call.allocate({2, channels}, call.math_type());
  if (!call.empty()) {
    frozen_stats(call.context(), {channels, call.vector("running_mean", running_mean),
                                  call.vector("running_var", running_var), eps, result.data_ptr()});
  }
  return result;
}

std::tuple<Tensor, Tensor> apply_op(const Tensor& x, const Tensor& stats,
                                    const OptionalTensor& weight, const OptionalTensor& bias,
                                    const OptionalTensor& residual,
                                    const OptionalTensor& residual_stats,
                                    const OptionalTensor& residual_weight,
                                    const OptionalTensor& residual_bias, int64_t act,
                                    bool with_mask) {
  const NormCall call(x);
  const Tensor y = call.allocate_like_input();
  const Tensor mask = call.allocate(with_mask ? call.mask_sizes() : Sizes{0}, ScalarType::Byte);
  if (!call.empty()) {
    apply(call.context(),
          {call.shape, call.matrix("x", x), call.norm(stats, weight, bias),
           call.matrix("residual", residual),
           call.norm(residual_stats, residual_weight, residual_bias), activation_of(act),
           y.data_ptr(), with_mask ? call.mask(mask) : nullptr});
  }
  return {y, mask};
}

Tensor bias_act_op(const Tensor& x, const OptionalTensor& bias, int64_t act, bool with_mask) {
  const NormCall call(x);
  const Tensor mask = call.allocate(with_mask ? call.mask_sizes() : Sizes{0}, ScalarType::Byte);
  if (!call.empty()) {
    apply(call.context(), {call.shape,
                           call.matrix("x", x),
                           call.norm({}, {}, bias),
                           nullptr,
                           {},
                           activation_of(act),
                           x.data_ptr(),
                           with_mask ? call.mask(mask) : nullptr});
  }
  return mask;
}

std::tuple<Tensor, Tensor> grad_sums_op(const Tensor& dy, const OptionalTensor& mask,
                                        const OptionalTensor& x, const OptionalTensor& stats,
                                        bool with_masked) {
  const NormCall call(dy);
  Tensor sums = call.allocate({2, call.shape.channels}, call.math_type());
  const Tensor masked =
      with_masked ? call.allocate_like_input() : call.allocate({0}, dy.scalar_type());
  if (call.empty()) return {torch::stable::zero_(sums), masked};
  const Tensor workspace = call.workspace();
  grad_sums(call.context(),
            {call.shape, call.matrix("dy", dy), call.mask(mask), call.matrix("x", x),
             call.vector_pair("stats", stats), workspace.mutable_data_ptr<double>(),
             sums.data_ptr(), with_masked ? masked.data_ptr() : nullptr});
  return {sums, masked};
}

std::tuple<Tensor, Tensor> grad_input_op(const Tensor& dy, const OptionalTensor& mask,
                                         const Tensor& x, const Tensor& stats,
                                         const OptionalTensor& weight, const OptionalTensor& sums,
                                         int64_t count, bool with_residual) {
  const NormCall call(x);
  const Tensor dx = call.allocate_like_input();
  const Tensor dresidual =
      with_residual ? call.allocate_like_input() : call.allocate({0}, x.scalar_type());
  if (!call.empty()) {
    grad_input(call.context(),
               {call.shape, call.matrix("dy", dy), call.mask(mask), call.matrix("x", x),
                call.norm(stats, weight, std::nullopt), call.vector_pair("sums", sums), count,
                dx.data_ptr(), with_residual ? dresidual.data_ptr() : nullptr});
  }
  return {dx, dresidual};
}

void add_grad_op(const Tensor& dx, const Tensor& dy, const Tensor& mask) {
  const NormCall call(dx);
  if (call.empty()) return;
  add_grad(call.context(),
           {call.shape, call.matrix("dy", dy), call.mask(mask), call.matrix("dx", dx)});
}

}  // namespace

FUSEDET_BIND(library) {
  library.impl("batch_norm_stats", TORCH_BOX(&stats_op));
  library.impl("batch_norm_frozen_stats", TORCH_BOX(&frozen_stats_op));
  library.impl("bias_act_", TORCH_BOX(&bias_act_op));
  library.impl("batch_norm_apply", TORCH_BOX(&apply_op));
  library.impl("batch_norm_grad_sums", TORCH_BOX(&grad_sums_op));
  library.impl("batch_norm_grad_input", TORCH_BOX(&grad_input_op));
  library.impl("add_masked_grad_", TORCH_BOX(&add_grad_op));
}

}  // namespace fusedet::batch_norm
