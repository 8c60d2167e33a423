// Forward convolves patches of the input. Backward convolves patches of the output's gradient with
// the mirrored filter, and multiplies the same spectra with those of the input's tiles to get the
// filter's gradient. Norms, activations and sums ride on the transforms' reads and writes.
#include "kernels/winograd.h"

#include "cpu/winograd_products.h"

namespace fusedet::winograd {
namespace {

// Transforms what `reader` gives for the tiles of rows `begin` to `end` of a batch.
template <typename Transform, int kSide, typename M, typename Reader>
void put_tiles(const Reader& reader, const Shape& shape, int64_t channels, int64_t first_tile,
               int64_t begin, int64_t end, const Spectra<M> spectra) {
  for (int64_t row = begin; row < end; ++row) {
    const Window<kSide> window(shape, first_tile + row);
    for (int64_t c = 0; c < channels; c += kWidth) {
      auto read = reader.at(c);
      spectra.template put<Transform, kSide>(
          row, c, [&](int i) FUSEDET_LAMBDA { return window.template row<M>(i, read); });
    }
  }
}

// A mean and a sum of squared deviations, which tiles join by Chan's rule.
template <typename M>
struct TileMoments {
  Vec<M> mean = {}, squares = {};

  FUSEDET_INLINE void add(Window<kTile> window, const Square<M, kTile>& values, int seen) {
    const int count = window.size();
    Vec<M> sum = {}, own_squares = {};
    window.for_each([&](int i, int j, int64_t) FUSEDET_LAMBDA { sum += values[i][j]; });
    const Vec<M> own_mean = sum * Vec<M>::all(M(1) / M(count));
    window.for_each([&](int i, int j, int64_t) FUSEDET_LAMBDA {
      own_squares += (values[i][j] - own_mean) * (values[i][j] - own_mean);
    });
    const Vec<M> gap = own_mean - mean, step = gap * Vec<M>::all(M(count) / M(seen + count));
    mean += step;
    squares += own_squares + gap * (step * Vec<M>::all(M(seen)));
  }
};

template <typename T, typename M>
void finish_outputs(const Shape& shape, const OutputWriter<T, kTile>& output, int64_t first_tile,
                    const Results<M>& results, SumPair* sums) {
  TileMoments<M> moments[kPanelColumns / kWidth];
  Square<M, kTile> values;
  int seen = 0;
  for (int64_t row = 0; row < results.tiles; ++row) {
    const Window<kTile> window(shape, first_tile + results.tile + row);
    for (int64_t c = 0; c < results.channels; c += kWidth) {
      results.spectra.template take<ToTile>(row, c, values);
      auto write = output.at(results.channel + c);
      window.for_each([&](int i, int j, int64_t pixel)
                          FUSEDET_LAMBDA { values[i][j] = write(pixel, values[i][j]); });
      if (sums) moments[c / kWidth].add(window, values, seen);
    }
    seen += window.size();
  }
  for (int64_t c = 0; sums && c < results.channels; c += kWidth) {
    Moments<M>{moments[c / kWidth].mean, {}, moments[c / kWidth].squares}.add_to(
        sums + results.channel + c, seen);
  }
}

template <typename T, typename M>
void finish_input_grads(const Shape& shape, const InputGradWriter<T, kTile>& dx, int64_t first_tile,
                        const Results<M>& results, SumPair* sums) {
  Vec<M> totals[kPanelColumns / kWidth][2] = {};
  Square<M, kTile> values;
  for (int64_t row = 0; row < results.tiles; ++row) {
    const Window<kTile> window(shape, first_tile + results.tile + row);
    for (int64_t c = 0; c < results.channels; c += kWidth) {
      results.spectra.template take<ToTile>(row, c, values);
      Vec<M> total = {}, product = {};
      auto write = dx.at(results.channel + c, kWidth, total, product);
      window.for_each([&](int i, int j, int64_t pixel)
                          FUSEDET_LAMBDA { write(pixel, values[i][j]); });
      totals[c / kWidth][0] += total;
      totals[c / kWidth][1] += product;
    }
  }
  for (int64_t c = 0; c < results.channels; c += kWidth)
    add_sums(sums + results.channel + c, totals[c / kWidth][0], totals[c / kWidth][1]);
}

// A large filter is transformed for each batch, and so is its gradient, so it wants large ones.
Batches batches_of(const Shape& shape, int64_t run_tiles) {
  return {shape, is_stored(shape.inputs, shape.outputs) ? 48 : kRoundedDepth, run_tiles};
}

// Each run has its own share of the filter's gradient, which has to be written and summed.
Batches backward_batches(const Shape& shape) { return batches_of(shape, 256); }

template <typename T, typename M = Math<T>>
void forward_as(const ForwardParams& p) {
  const Shape& shape = p.shape;
  const auto filter = Filter<T>::prepared(shape, p.prepared);
  const Batches batches = batches_of(shape, 1);
  const int64_t rows = batches.capacity();
  const InputReader<T, kTile> input(p.input, shape.inputs);
  GroupSums sums(p.y_stats.stats ? batches.groups() : 0, shape.outputs);
  const OutputWriter<T, kTile> output(p);

  batches.for_each([&](const Batches::Batch& batch) {
    const int64_t first = batch.first, count = batch.count;
    const Spectra<M> patches(scratch<M>(4, Spectra<M>::size(rows, shape.inputs)), rows,
                             shape.inputs);
    Batches::for_each_group(count, [&](int64_t, int64_t begin, int64_t end) {
      put_tiles<FromPatch, kPatch>(input, shape, shape.inputs, first, begin, end, patches);
    });
    const Patch images[] = {batches.rows_of<T>(p.y, shape.outputs, first),
                            batches.rows_of<T>(p.residual, shape.outputs, first),
                            batches.rows_of<T>(p.input.x, shape.inputs, first + count)};
    filter.apply(patches, patches, batch, images, [&](const Results<M>& results) {
      const int64_t group = batch.first_group + results.tile / Batches::kGroup;
      finish_outputs(shape, output, first, results, p.y_stats.stats ? sums.of(group) : nullptr);
    });
  });
  sums.store_stats<M>(p);
}

int64_t filter_size(const Shape& s) { return s.outputs * kTaps * kTaps * s.inputs; }

// The workspace has the shares of all runs but the first, and then the stored filter.
int64_t shares_size(const Shape& s) { return (backward_batches(s).runs() - 1) * filter_size(s); }

template <typename T, typename M = Math<T>>
void backward_as(const BackwardParams& p) {
  const Shape& shape = p.shape;
  const Batches batches = backward_batches(shape);
  const int64_t rows = batches.capacity();
  const int64_t size =
      2 * Spectra<M>::size(rows, shape.outputs) + Spectra<M>::size(rows, shape.inputs);
  M *const dfilter = static_cast<M*>(p.dfilter), *const shares = static_cast<M*>(p.workspace);
  const auto filter =
      Filter<T>::mirrored(shape, p.filter, p.dx ? shares + shares_size(shape) : nullptr);
  const InputReader<T, kTile> input(p.input, shape.inputs);
  const GradReader<T, kTile> grad(p.grad);
  const InputGradWriter<T, kTile> dx(p, input);
  GroupSums sums(batches.groups(), shape.inputs);

  batches.for_each([&](const Batches::Batch& batch) {
    const int64_t first = batch.first, count = batch.count;
    const Spectra<M> patches(scratch<M>(4, size), rows, shape.outputs);
    const Spectra<M> spare(patches.end(), rows, shape.outputs),
        tiles(spare.end(), rows, shape.inputs);
    Batches::for_each_group(count, [&](int64_t, int64_t begin, int64_t end) {
      put_tiles<FromPatch, kPatch>(grad, shape, shape.outputs, first, begin, end, patches);
    });
    if (p.dx) {
      const Patch images[] = {batches.rows_of<T>(p.dx, shape.inputs, first),
                              batches.rows_of<T>(p.added, shape.inputs, first),
                              batches.rows_of<T>(p.input.x, shape.inputs, first)};
      filter.apply(patches, spare, batch, images, [&](const Results<M>& results) {
        const int64_t group = batch.first_group + results.tile / Batches::kGroup;
        finish_input_grads(shape, dx, first, results, sums.of(group));
      });
    }
    if (!dfilter) return;
    Batches::for_each_group(count, [&](int64_t, int64_t begin, int64_t end) {
      put_tiles<FromTile, kTile>(input, shape, shape.inputs, first, begin, end, tiles);
    });
    const Patch images[] = {
        batches.rows_of<T>(p.grad.dy, shape.outputs, first + count),
        batches.rows_of<T>(p.grad.sums ? p.grad.x : nullptr, shape.outputs, first + count)};
    M* const share = batch.run == 0 ? dfilter : shares + (batch.run - 1) * filter_size(shape);
    add_filter_grad<T>(shape, patches, tiles, batch, images, share);
  });
  sums.store_grad_sums<M>(p);
  if (dfilter) add_shares(dfilter, shares, batches.runs() - 1, filter_size(shape));
}

// Integers leave a part of it unused.
int64_t prepared_size(Context, const Shape& s) { return Filter<float>::size(s.inputs, s.outputs); }

int64_t backward_workspace(const Shape& s) {
  const bool stores = is_stored(s.inputs, s.outputs);
  return shares_size(s) + (stores ? Filter<float>::size(s.outputs, s.inputs) : 0);
}

void prepare(Context context, const FilterParams& p) {
  dispatch_without_half(context, [&](auto x) { Filter<decltype(x)>::prepare(p); });
}

void forward(Context context, const ForwardParams& p) {
  dispatch_without_half(context, [&](auto x) { forward_as<decltype(x)>(p); });
}

void backward(Context context, const BackwardParams& p) {
  dispatch_without_half(context, [&](auto x) { backward_as<decltype(x)>(p); });
}

}  // namespace

const Algorithm kAlgorithm = {prepared_size, backward_workspace, prepare, forward, backward};

}  // namespace fusedet::winograd
