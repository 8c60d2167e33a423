// The three operators of a convolution::Algorithm.
//
// A `Method` is a DenseMethod with kAlgorithm, and shape(x, filter, geometry...), which checks.
// The geometry's arguments, if it has any, come last.
#pragma once

#include <tuple>

#include "bindings/norm_call.h"
#include "kernels/convolution.h"

namespace fusedet::convolution {

using batch_norm::NormCall;

// The work that a task stages grows with a setting's square.
constexpr int64_t kMaxSetting = 64;

struct DenseMethod {
  static constexpr auto kLastActivation = batch_norm::Activation::kRelu6;

  static void check_filter(const Tensor& filter) {
    STD_TORCH_CHECK(filter.scalar_type() == Call(filter).math_type(),
                    "fusedet: expected a filter in float32 or float64");
  }

  static int64_t filter_inputs(const Shape& shape) { return shape.inputs; }

  static Shape shape(const Tensor& x, const Tensor& filter, const Sizes& stride,
                     const Sizes& padding, const Sizes& dilation) {
    const Sizes in = image_sizes("x", x), taps = image_sizes("filter", filter);
    STD_TORCH_CHECK(x.scalar_type() != ScalarType::Half, "fusedet: x cannot be float16");
    STD_TORCH_CHECK(stride.size() == 2 && padding.size() == 2 && dilation.size() == 2,
                    "fusedet: stride, padding and dilation must have two entries");
    const auto axis = [&](int i) {
      STD_TORCH_CHECK(stride[i] > 0 && padding[i] >= 0 && dilation[i] > 0 &&
                          std::max({stride[i], padding[i], dilation[i]}) <= kMaxSetting,
                      "fusedet: stride, padding or dilation is out of range");
      const int64_t spare = in[2 + i] + 2 * padding[i] - dilation[i] * (taps[2 + i] - 1) - 1;
      STD_TORCH_CHECK(spare >= 0, "fusedet: the filter is larger than the padded input");
      return Axis{in[2 + i],  spare / stride[i] + 1, taps[2 + i], stride[i], padding[i],
                  dilation[i]};
    };
    return {in[0], in[1], taps[0], axis(0), axis(1)};
  }
};

template <typename Method>
struct ConvolutionCall {
  Shape shape;
  NormCall in, out;
  Sizes filter_sizes;

  ConvolutionCall(const Tensor& x, const Tensor& filter, const Shape& shape)
      : shape(shape),
        in(x, {shape.batch, shape.inputs, shape.rows.x_size, shape.columns.x_size}),
        out(x, {shape.batch, shape.outputs, shape.rows.y_size, shape.columns.y_size}),
        filter_sizes{shape.outputs, Method::filter_inputs(shape), shape.rows.taps,
                     shape.columns.taps} {
    STD_TORCH_CHECK(x.numel() > 0 && filter.numel() > 0, "fusedet: expected pixels and channels");
    in.image("filter", filter, filter_sizes, in.math_type());
  }

  Input input(const Tensor& x, const OptionalTensor& stats, const OptionalTensor& weight,
              const OptionalTensor& bias, int64_t act) const {
    STD_TORCH_CHECK(stats || act == 0, "fusedet: an activation of x needs its stats");
    return {in.matrix("x", x), in.norm(stats, weight, bias),
            batch_norm::activation_of(act, Method::kLastActivation)};
  }
};

template <typename Method>
Tensor filter_op(const Tensor& filter, const OptionalTensor& stats, const OptionalTensor& weight,
                 bool for_bfloat16) {
  const Sizes sizes = image_sizes("filter", filter);
  const Shape shape = {1, sizes[1], sizes[0], {.taps = sizes[2]}, {.taps = sizes[3]}};
  const NormCall call(filter, {1, shape.outputs});
  STD_TORCH_CHECK(filter.numel() > 0, "fusedet: expected taps and channels");
  Method::check_filter(filter);
  STD_TORCH_CHECK(!for_bfloat16 || filter.scalar_type() == ScalarType::Float,
                  "fusedet: expected a filter in float32");
  const Context context = for_bfloat16 ? Context{Dtype::kBFloat16, nullptr} : call.context();
  const Tensor prepared =
      call.allocate_math_if(true, {Method::kAlgorithm.prepared_size(context, shape)});
  Method::kAlgorithm.prepare(context, {shape, call.activation("filter", filter, sizes),
                                       call.norm(stats, weight, {}), prepared.data_ptr()});
  return prepared;
}

template <typename Method, typename... Geometry>
std::tuple<Tensor, Tensor> forward_op(const Tensor& x, const OptionalTensor& x_stats,
                                      const OptionalTensor& x_weight, const OptionalTensor& x_bias,
                                      int64_t x_act, const Tensor& filter, const Tensor& prepared,
                                      const OptionalTensor& stats, const OptionalTensor& weight,
                                      const OptionalTensor& bias, const OptionalTensor& residual,
                                      int64_t act, bool with_stats,
                                      const OptionalTensor& running_mean,
                                      const OptionalTensor& running_var, double momentum,
                                      double eps, Geometry... geometry) {
  const ConvolutionCall<Method> call(x, filter, Method::shape(x, filter, geometry...));
  const NormCall& out = call.out;
  const Algorithm& algorithm = Method::kAlgorithm;
  const Tensor y = out.allocate_image(out.sizes);
  const Tensor y_stats = out.allocate_math_if(with_stats, {2, call.shape.outputs});
  algorithm.forward(
      out.context(),
      {call.shape, call.input(x, x_stats, x_weight, x_bias, x_act),
       out.table("prepared", prepared, {algorithm.prepared_size(out.context(), call.shape)},
                 out.math_type()),
       out.norm(stats, weight, bias), out.matrix("residual", residual),
       batch_norm::activation_of(act), y.data_ptr(),
       out.stats_params(memory_of(y_stats), running_mean, running_var, momentum, eps)});
  return {y, y_stats};
}

template <typename Method, typename... Geometry>
std::tuple<Tensor, Tensor, Tensor> backward_op(
    const Tensor& x, const OptionalTensor& x_stats, const OptionalTensor& x_weight,
    const OptionalTensor& x_bias, int64_t x_act, const Tensor& filter, const Tensor& dy,
    const OptionalTensor& mask, const OptionalTensor& y, const OptionalTensor& stats,
    const OptionalTensor& weight, const OptionalTensor& sums, int64_t count,
    const OptionalTensor& added, const OptionalTensor& added_mask, bool with_dx, bool with_dfilter,
    Geometry... geometry) {
  const ConvolutionCall<Method> call(x, filter, Method::shape(x, filter, geometry...));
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
                        call.input(x, x_stats, x_weight, x_bias, x_act),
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
