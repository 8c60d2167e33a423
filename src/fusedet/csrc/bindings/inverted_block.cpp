#include "kernels/inverted_block.h"

#include "bindings/planewise_method.h"
#include "kernels/im2col.h"

namespace fusedet::inverted_block {
namespace {

Tensor infer_op(const Tensor& x, const OptionalTensor& expand, const OptionalTensor& expand_stats,
                const OptionalTensor& expand_weight, const OptionalTensor& expand_bias,
                const Tensor& filter, const Tensor& depthwise, const OptionalTensor& stats,
                const OptionalTensor& weight, const OptionalTensor& bias, const Tensor& project,
                const Tensor& project_stats, const OptionalTensor& project_weight,
                const OptionalTensor& project_bias, int64_t hidden_act, int64_t act,
                bool adds_input, const Sizes& stride, const Sizes& padding) {
  const convolution::Shape shape = planewise::Method::shape(x, filter, stride, padding, {1, 1});
  const int64_t inputs = x.size(1), hidden = shape.outputs, outputs = project_stats.numel() / 2;
  const Sizes y_sizes = {shape.batch, outputs, shape.rows.y_size, shape.columns.y_size};
  const batch_norm::NormCall call(x);
  STD_TORCH_CHECK(!call.empty() && hidden > 0 && outputs > 0,
                  "fusedet: expected pixels and channels");
  STD_TORCH_CHECK(expand || inputs == hidden,
                  "fusedet: without expand, the filter must have x's channels");
  STD_TORCH_CHECK(!adds_input || y_sizes == call.sizes,
                  "fusedet: y must have x's shape, to add it");
  STD_TORCH_CHECK(x.scalar_type() != ScalarType::BFloat16 || (inputs | hidden) % 2 == 0,
                  "fusedet: expected even numbers of channels");
  const auto layer = [&](const convolution::Algorithm& algorithm, const convolution::Shape& own,
                         const OptionalTensor& prepared, const auto&... norm) {
    return Layer{call.table("prepared", prepared, {algorithm.prepared_size(call.context(), own)},
                            call.math_type()),
                 batch_norm::NormCall(x, {1, own.outputs}).norm(norm...)};
  };
  const convolution::Axis one = {.taps = 1};
  const Tensor y = call.allocate_image(y_sizes);
  infer(call.context(), {shape, inputs, outputs, call.matrix("x", x),
                         layer(im2col::kAlgorithm, {1, inputs, hidden, one, one}, expand,
                               expand_stats, expand_weight, expand_bias),
                         layer(planewise::kAlgorithm, shape, depthwise, stats, weight, bias),
                         layer(im2col::kAlgorithm, {1, hidden, outputs, one, one}, project,
                               project_stats, project_weight, project_bias),
                         batch_norm::activation_of(hidden_act), batch_norm::activation_of(act),
                         adds_input, y.data_ptr()});
  return y;
}

}  // namespace

FUSEDET_BIND(library) { library.impl("inverted_block", TORCH_BOX(&infer_op)); }

}  // namespace fusedet::inverted_block
