#pragma once

#include "bindings/tensor.h"
#include "kernels/batch_norm.h"

namespace fusedet::batch_norm {

inline Activation activation_of(int64_t act, Activation last = Activation::kRelu6) {
  STD_TORCH_CHECK(0 <= act && act <= int64_t(last), "fusedet: unknown activation ", act);
  return Activation(act);
}

// A call whose tensors all follow one shape.
struct NormCall : Call {
  Sizes sizes;
  Matrix shape;

  explicit NormCall(const Tensor& x) : NormCall(x, sizes_of(x)) {}

  NormCall(const Tensor& like, const Sizes& own_sizes)
      : Call(like), sizes(own_sizes), shape{1, sizes[1]} {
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

  // All but the input and the workspace.
  StatsParams stats_params(void* stats, const OptionalTensor& running_mean,
                           const OptionalTensor& running_var, double momentum, double eps) const {
    STD_TORCH_CHECK(running_mean.has_value() == running_var.has_value(),
                    "fusedet: running_mean and running_var go together");
    return {shape,
            nullptr,
            momentum,
            eps,
            nullptr,
            stats,
            vector("running_mean", running_mean),
            vector("running_var", running_var)};
  }

  Tensor workspace() const { return allocate({workspace_size(shape)}, ScalarType::Double); }
};

}  // namespace fusedet::batch_norm
