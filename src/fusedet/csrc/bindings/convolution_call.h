// The three operators of a convolution::Algorithm.
//
// A `Method` has kAlgorithm, check_filter(filter), and shape(x, filter, geometry...), which checks.
// The geometry's arguments, if it has any, come last.
#pragma once

#include <tuple>

#include "bindings/norm_call.h"
#include "kernels/convolution.h"

namespace fusedet::convolution {

using batch_norm::NormCall;

struct ConvolutionCall {
  Shape shape;
  NormCall in, out;
  Sizes filter_sizes;

  ConvolutionCall(const Tensor& x, const Tensor& filter, const Shape& shape)
      : shape(shape),
        in(x),
        out(x, {shape.batch, shape.outputs, shape.rows.y_size, shape.columns.y_size}),
        filter_sizes{shape.outputs, shape.inputs, shape.rows.taps, shape.columns.taps} {
    STD_TORCH_CHECK(x.numel() > 0 && filter.numel() > 0, "fusedet: expected pixels and channels");
    in.image("filter", filter, filter_sizes, in.math_type());
  }

  Input input(const Tensor& x, const OptionalTensor& stats, const OptionalTensor& weight,
              const OptionalTensor& bias) const {
    return {in.matrix("x", x), in.norm(stats, weight, bias)};
  }
};

template <typename Method>
Tensor filter_op(const Tensor& filter, const OptionalTensor& stats, const OptionalTensor& weight) {
  const Sizes sizes = image_sizes("filter", filter);
  const Shape shape = {1, sizes[1], sizes[0], {.taps = sizes[2]}, {.taps = sizes[3]}};
  const NormCall call(filter, {1, shape.outputs});
  STD_TORCH_CHECK(filter.numel() > 0, "fusedet: expected taps and channels");
  Method::check_filter(filter);
  const Tensor prepared = call.allocate_math_if(true, {Method::kAlgorithm.prepared_size(shape)});
  Method::kAlgorithm.prepare(call.context(), {shape, call.activation("filter", filter, sizes),
                                              call.norm(stats, weight, {}), prepared.data_ptr()});
  return prepared;
}

template <typename Method, typename... Geometry>
std::tuple<Tensor, Tensor> forward_op(
    const Tensor& x, const OptionalTensor& x_stats, const OptionalTensor& x_weight,
    const OptionalTensor& x_bias, const Tensor& filter, const Tensor& prepared,
    const OptionalTensor& stats, const OptionalTensor& weight, const OptionalTensor& bias,
    const OptionalTensor& residual, bool relu, bool with_stats, const OptionalTensor& running_mean,
    const OptionalTensor& running_var, double momentum, double eps, Geometry... geometry) {
  const ConvolutionCall call(x, filter, Method::shape(x, filter, geometry...));
  const NormCall& out = call.out;
  const Algorithm& algorithm = Method::kAlgorithm;
  const Tensor y = out.allocate_image(out.sizes);
  const Tensor y_stats = out.allocate_math_if(with_stats, {2, call.shape.outputs});
  const Tensor workspace = out.allocate_math_if(true, {algorithm.forward_workspace(call.shape)});
  algorithm.forward(
      out.context(),
      {call.shape, call.input(x, x_stats, x_weight, x_bias),
       out.table("spectra", prepared, {algorithm.prepared_size(call.shape)}, out.math_type()),
       out.norm(stats, weight, bias), out.matrix("residual", residual), relu, y.data_ptr(),
       out.stats_params(memory_of(y_stats), running_mean, running_var, momentum, eps),
       memory_of(workspace)});
  return {y, y_stats};
}

template <typename Method, typename... Geometry>
std::tuple<Tensor, Tensor, Tensor> backward_op(
    const Tensor& x, const OptionalTensor& x_stats, const OptionalTensor& x_weight,
    const OptionalTensor& x_bias, const Tensor& filter, const Tensor& dy,
    const OptionalTensor& mask, const OptionalTensor& y, const OptionalTensor& stats,
    const OptionalTensor& weight, const OptionalTensor& sums, int64_t count,
    const OptionalTensor& added, const OptionalTensor& added_mask, bool with_dx, bool with_dfilter,
    Geometry... geometry) {
  const ConvolutionCall call(x, filter, Method::shape(x, filter, geometry...));
  const NormCall &in = call.in, &out = call.out;
  const Algorithm& algorithm = Method::kAlgorithm;
  STD_TORCH_CHECK(!sums || (y && stats), "fusedet: sums need y and its stats");
  const Tensor dx = out.allocate_if(with_dx, in.sizes);
  const Tensor dfilter = Call(filter).allocate_if(with_dfilter, call.filter_sizes);
  const Tensor x_sums = out.allocate_math_if(with_dx && x_stats, {2, call.shape.inputs});
  const Tensor workspace = out.allocate_math_if(true, {algorithm.backward_workspace(call.shape)});
  if (with_dx || with_dfilter) {
    algorithm.backward(in.context(),
                       {call.shape,
                        {out.shape, out.matrix("dy", dy), out.mask(mask), out.matrix("y", y),
                         out.norm(stats, weight, {}), out.vector_pair("sums", sums), count},
                        call.input(x, x_stats, x_weight, x_bias),
                        filter.data_ptr(),
                        in.matrix("added", added),
                        in.mask(added_mask),
                        memory_of(dx),
                        memory_of(dfilter),
                        memory_of(x_sums),
                        memory_of(workspace)});
  }
  return {dx, dfilter, x_sums};
}

}  // namespace fusedet::convolution
