// Chooses between the tuned and the general kernels.
#include "kernels/depthwise.h"

#include "cuda/depthwise_general.cuh"
#include "cuda/depthwise_tuned.cuh"

namespace fusedet::depthwise {
namespace {

// Calls body(T{}, size, stride) if a tuned kernel fits.
template <typename Body>
bool dispatch_tuned(Context context, const Geometry& shape,
                    std::initializer_list<const void*> tensors, const Body& body) {
  if (!packs_aligned(shape.outputs(), tensors) || kPackSize % shape.multiplier != 0) return false;
  bool tuned = false;
  dispatch(context, [&](auto element) {
    if constexpr (!std::is_same_v<decltype(element), double>) {
      tuned = depthwise::dispatch_tuned(
          shape, [&](auto size, auto stride) { body(element, size, stride); });
    }
  });
  return tuned;
}

// How many partial sums each tap gets.
int64_t grad_filter_blocks(const Geometry& shape) {
  const int64_t tiles = ceil_div(shape.outputs(), kTileChannels);
  return blocks_for(output_pixels(shape), 2 * kGradFilterStrips * kStrip, tiles, 4);
}

}  // namespace

int64_t workspace_size(const Geometry& shape) {
  return grad_filter_blocks(shape) * shape.taps() * shape.outputs();
}

void forward(Context context, const ForwardParams& p) {
  const Geometry& shape = p.shape;
  const bool tuned =
      dispatch_tuned(context, shape, {p.x, p.y}, [&](auto element, auto size, auto stride) {
        const auto kernel =
            tuned_forward_kernel<decltype(element), decltype(size)::value, decltype(stride)::value>;
        launch(context, kernel, strip_grid(shape, shape.rows.out, shape.columns.out), p);
      });
  if (tuned) return;
  dispatch(context, [&](auto element) {
    launch(context, general_forward_kernel<decltype(element)>,
           index_grid(output_pixels(shape) * shape.outputs()), p);
  });
}

void grad_input(Context context, const GradInputParams& p) {
  const Geometry& shape = p.shape;
  const bool tuned =
      dispatch_tuned(context, shape, {p.dy, p.dx}, [&](auto element, auto size, auto stride) {
        const auto kernel = tuned_grad_input_kernel<decltype(element), decltype(size)::value,
                                                    decltype(stride)::value>;
        launch(context, kernel,
               strip_grid(shape, shape.rows.in, shape.columns.in + shape.columns.padding), p);
      });
  if (tuned) return;
  dispatch(context, [&](auto element) {
    launch(context, general_grad_input_kernel<decltype(element)>, index_grid(input_size(shape)), p);
  });
}

void grad_filter(Context context, const GradFilterParams& p) {
  const Geometry& shape = p.shape;
  const int blocks = grad_filter_blocks(shape);
  const bool tuned =
      dispatch_tuned(context, shape, {p.dy, p.x}, [&](auto element, auto size, auto stride) {
        const auto kernel = tuned_grad_filter_kernel<decltype(element), decltype(size)::value,
                                                     decltype(stride)::value>;
        const dim3 tiles(ceil_div(shape.outputs(), kTileChannels), blocks);
        launch(context, kernel, {tiles, dim3(kTilePacks, kGradFilterStrips, decltype(size)::value)},
               p);
      });
  dispatch(context, [&](auto element) {
    using T = decltype(element);
    if (!tuned) launch(context, general_grad_filter_kernel<T>, table_grid(shape, blocks), p);
    launch(context, finish_grad_filter_kernel<T>, table_grid(shape, 1), p, blocks);
  });
}

}  // namespace fusedet::depthwise
