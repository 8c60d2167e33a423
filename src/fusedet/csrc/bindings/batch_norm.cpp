#include "kernels/batch_norm.h"

#include <tuple>

#include "bindings/tensor.h"

namespace fusedet::batch_norm {
namespace {

// A call whose tensors all follow the shape of x.
struct NormCall : Call {
  Sizes sizes;
  Matrix shape;

  explicit NormCall(const Tensor& x) : Call(x), sizes(sizes_of(x)), shape{1, sizes[1]} {
    for (size_t dim = 0; dim < sizes.size(); ++dim) shape.rows *= dim == 1 ? 1 : sizes[dim];
  }

  bool empty() const { return shape.rows == 0 || shape.channels == 0; }
  Sizes mask_sizes() const { return {shape.rows, mask_bytes(shape.channels)}; }

  void* matrix(const char* name, const OptionalTensor& tensor) const {
    return activation(name, tensor, sizes);
  }

  void* vector(const char* name, const OptionalTensor& tensor) const {
    return table(name, tensor, {shape.channels}, math_type());
  }

  void* vector_pair(const char* name, const OptionalTensor& tensor) const {
    return table(name, tensor, {2, shape.channels}, math_type());
  }

  uint8_t* mask(const OptionalTensor& tensor) const {
    return static_cast<uint8_t*>(table("mask", tensor, mask_sizes(), ScalarType::Byte));
  }

  Norm norm(const OptionalTensor& stats, const OptionalTensor& weight,
            const OptionalTensor& bias) const {
    return {vector_pair("stats", stats), vector("weight", weight), vector("bias", bias)};
  }

  Tensor workspace() const { return allocate({workspace_size(shape)}, ScalarType::Double); }
};

Tensor stats_op(const Tensor& x, const OptionalTensor& running_mean,
                const OptionalTensor& running_var, double momentum, double eps) {
  const NormCall call(x);
  STD_TORCH_CHECK(!call.empty(), "fusedet: an empty tensor has no statistics");
  STD_TORCH_CHECK(running_mean.has_value() == running_var.has_value(),
                  "fusedet: running_mean and running_var go together");
  const Tensor result = call.allocate({2, call.shape.channels}, call.math_type());
  const Tensor workspace = call.workspace();
  stats(call.context(),
        {call.shape, call.matrix("x", x), momentum, eps, workspace.mutable_data_ptr<double>(),
         result.data_ptr(), call.vector("running_mean", running_mean),
         call.vector("running_var", running_var)});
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
  STD_TORCH_CHECK(0 <= act && act <= int64_t(Activation::kRelu6), "fusedet: unknown activation ",
                  act);
  const Tensor y = call.allocate_like_input();
  const Tensor mask = call.allocate(with_mask ? call.mask_sizes() : Sizes{0}, ScalarType::Byte);
  if (!call.empty()) {
    apply(call.context(), {call.shape, call.matrix("x", x), call.norm(stats, weight, bias),
                           call.matrix("residual", residual),
                           call.norm(residual_stats, residual_weight, residual_bias),
                           Activation(act), y.data_ptr(), with_mask ? call.mask(mask) : nullptr});
  }
  return {y, mask};
}

Tensor grad_sums_op(const Tensor& dy, const OptionalTensor& mask, const Tensor& x,
                    const Tensor& stats) {
  const NormCall call(x);
  Tensor sums = call.allocate({2, call.shape.channels}, call.math_type());
  if (call.empty()) return torch::stable::zero_(sums);
  const Tensor workspace = call.workspace();
  grad_sums(call.context(), {call.shape, call.matrix("dy", dy), call.mask(mask),
                             call.matrix("x", x), call.vector_pair("stats", stats),
                             workspace.mutable_data_ptr<double>(), sums.data_ptr()});
  return sums;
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
  library.impl("batch_norm_apply", TORCH_BOX(&apply_op));
  library.impl("batch_norm_grad_sums", TORCH_BOX(&grad_sums_op));
  library.impl("batch_norm_grad_input", TORCH_BOX(&grad_input_op));
  library.impl("add_masked_grad_", TORCH_BOX(&add_grad_op));
}

}  // namespace fusedet::batch_norm
