// Forward convolves patches of the input. Backward convolves patches of the output's gradient with
// the mirrored filter, and multiplies the same spectra with those of the input's tiles to get the
// filter's gradient. Norms, activations and sums ride on the transforms' reads and writes.
#include "kernels/winograd.h"

#include "cpu/matmul.h"
#include "cpu/winograd_tiles.h"

namespace fusedet::winograd {
namespace {

constexpr int kFilterSize = kTaps * kTaps;

// Transforms what `reader` gives for the tiles of rows `begin` to `end` of a batch.
template <typename Transform, int kSide, typename M, typename Reader>
void put_tiles(const Reader& reader, const Shape& shape, int64_t channels, int64_t first_tile,
               int64_t begin, int64_t end, const Spectra<M> spectra) {
  Square<M, kSide> values;
  for (int64_t row = begin; row < end; ++row) {
    const Window<kSide> window(shape, first_tile + row);
    for (int64_t c = 0; c < channels; c += kWidth) {
      window.gather(values, reader.at(c));
      spectra.template put<Transform>(row, c, values);
    }
  }
}

// The scaled filter's spectra as [inputs, outputs], which takes a transposition.
template <typename M>
void transform_filter_as(const FilterParams& p) {
  const int64_t inputs = p.shape.inputs, outputs = p.shape.outputs;
  const Spectra<M> spectra(p.prepared, inputs, outputs);
  const std::vector<M> scales = batch_norm::forward_table<M>(p.folded, outputs).scale;
  const M* filter = static_cast<const M*>(p.filter);
  spectra.clear_padding(inputs, outputs);
  parallel_for(inputs / kWidth, 1, [&](int64_t begin, int64_t end) {
    Square<M, kTaps> block[kWidth];  // for each of sixteen inputs, the taps of sixteen outputs
    for (int64_t c = begin * kWidth; c < end * kWidth; c += kWidth) {
      for (int64_t o = 0; o < outputs; o += kWidth) {
        for (int tap = 0; tap < kFilterSize; ++tap) {
          for (int i = 0; i < kWidth; ++i) {
            const M* source = filter + ((o + i) * kFilterSize + tap) * inputs + c;
            __builtin_prefetch(source + kWidth * kFilterSize * inputs, 0, 2);
            M* lane = reinterpret_cast<M*>(&block[0][tap / kTaps][tap % kTaps]) + i;
            const M scale = scales[o + i];
            for (int k = 0; k < kWidth; ++k) lane[k * kFilterSize * kWidth] = source[k] * scale;
          }
        }
        for (int i = 0; i < kWidth; ++i) spectra.template put<FromFilter>(c + i, o, block[i]);
      }
    }
  });
}

// Calls body(output, first input, place), where place(i, j) is the mirrored tap's offset.
template <typename Body>
void for_each_mirrored_filter(const Shape& shape, const Body& body) {
  parallel_for(shape.outputs, 1, [&](int64_t begin, int64_t end) {
    for (int64_t o = begin; o < end; ++o) {
      for (int64_t c = 0; c < shape.inputs; c += kWidth) {
        body(o, c, [&](int i, int j) {
          return ((o + 1) * kFilterSize - 1 - (i * kTaps + j)) * shape.inputs + c;
        });
      }
    }
  });
}

template <typename M>
void put_mirrored_filter(const BackwardParams& p, const Spectra<M> spectra) {
  for_each_mirrored_filter(p.shape, [&](int64_t o, int64_t c, const auto& place) {
    Square<M, kTaps> taps;
    for (int i = 0; i < kTaps; ++i) {
      for (int j = 0; j < kTaps; ++j)
        taps[i][j] = load(static_cast<const M*>(p.filter) + place(i, j));
    }
    spectra.template put<FromFilter>(o, c, taps);
  });
}

template <typename M>
void take_filter_grad(const BackwardParams& p, const Spectra<M> spectra) {
  for_each_mirrored_filter(p.shape, [&](int64_t o, int64_t c, const auto& place) {
    Square<M, kTaps> taps;
    spectra.template take<ToFilter>(o, c, taps);
    for (int i = 0; i < kTaps; ++i) {
      for (int j = 0; j < kTaps; ++j) store(static_cast<M*>(p.dfilter) + place(i, j), taps[i][j]);
    }
  });
}

// For bfloat16 images the products are in integers. In bfloat16 they would err 3 times as much as
// a direct convolution.
template <typename T, typename ProductAt, typename M = Math<T>>
void multiply_points(const ProductAt& product_at) {
  parallel_for(kPoints, 1, [&](int64_t begin, int64_t end) {
    for (int point = int(begin); point < end; ++point) {
      const Product<M> next = product_at(point + 1);
      Upcoming upcoming;
      upcoming.set(0, next.c, next.rows * next.c_pitch);
      upcoming.set(1, next.a, std::max(next.rows * next.a_row_step, next.depth * next.a_depth_step));
      upcoming.set(2, next.b, next.depth * next.b_pitch);
      if constexpr (std::is_same_v<T, M>) {
        multiply<M>(product_at(point), upcoming);
      } else {
        multiply_rounded(product_at(point), upcoming);
      }
    }
  });
}

// results = patches * filter, at one point.
template <typename M>
Product<M> filtering(int point, int64_t tiles, int64_t inputs, int64_t outputs,
                     const Spectra<M>& patches, const Spectra<M>& filter,
                     const Spectra<M>& results) {
  return {.rows = tiles,
          .columns = outputs,
          .depth = inputs,
          .a = patches.matrix(point),
          .a_row_step = patches.pitch,
          .a_depth_step = 1,
          .b = filter.matrix(point),
          .b_pitch = filter.pitch,
          .c = results.matrix(point),
          .c_pitch = results.pitch};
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
                    int64_t begin, int64_t end, const Spectra<M> results, SumPair* sums) {
  const int64_t channels = shape.outputs;
  std::vector<TileMoments<M>> moments(sums ? channels / kWidth : 0);
  Square<M, kTile> values;
  int seen = 0;
  for (int64_t row = begin; row < end; ++row) {
    const Window<kTile> window(shape, first_tile + row);
    for (int64_t c = 0; c < channels; c += kWidth) {
      results.template take<ToTile>(row, c, values);
      auto write = output.at(c);
      window.for_each([&](int i, int j, int64_t pixel)
                          FUSEDET_LAMBDA { values[i][j] = write(pixel, values[i][j]); });
      if (sums) moments[c / kWidth].add(window, values, seen);
    }
    seen += window.size();
  }
  for (size_t v = 0; v < moments.size(); ++v) {
    M means[kWidth], squares[kWidth];
    store(means, moments[v].mean);
    store(squares, moments[v].squares);
    for (int i = 0; i < kWidth; ++i)
      sums[v * kWidth + i] += batch_norm::shifted({0, squares[i]}, seen, means[i]);
  }
}

template <typename T, typename M>
void finish_input_grads(const Shape& shape, const InputGradWriter<T, kTile>& dx, int64_t first_tile,
                        int64_t begin, int64_t end, const Spectra<M> results, SumPair* sums) {
  const int64_t channels = shape.inputs;
  std::vector<M> totals(channels), products(channels);
  Square<M, kTile> values;
  for (int64_t row = begin; row < end; ++row) {
    const Window<kTile> window(shape, first_tile + row);
    for (int64_t c = 0; c < channels; c += kWidth) {
      results.template take<ToTile>(row, c, values);
      Vec<M> total = load(&totals[c]), product = load(&products[c]);
      auto write = dx.at(c, kWidth, total, product);
      window.for_each([&](int i, int j, int64_t pixel)
                          FUSEDET_LAMBDA { write(pixel, values[i][j]); });
      store(&totals[c], total);
      store(&products[c], product);
    }
  }
  for (int64_t c = 0; c < channels; ++c) sums[c] += {totals[c], products[c]};
}

template <typename T, typename M = Math<T>>
void forward_as(const ForwardParams& p) {
  const Shape& shape = p.shape;
  const Batches batches(shape);
  const Spectra<M> filter(p.prepared, shape.inputs, shape.outputs);
  const Spectra<M> patches(scratch<M>(4, Spectra<M>::size(batches.capacity(), shape.inputs)+Spectra<M>::size(batches.capacity(), shape.outputs)), batches.capacity(), shape.inputs);
  const Spectra<M> results(patches.end(), batches.capacity(), shape.outputs);
  const InputReader<T, kTile> input(p.input, shape.inputs);
  GroupSums sums(batches.groups(), shape.outputs);
  const OutputWriter<T, kTile> output(p);

  batches.for_each([&](int64_t first, int64_t count) {
    Batches::for_each_group(count, [&](int64_t, int64_t begin, int64_t end) {
      put_tiles<FromPatch, kPatch>(input, shape, shape.inputs, first, begin, end, patches);
    });
    multiply_points<T>([&](int point) {
      return filtering(point, count, shape.inputs, shape.outputs, patches, filter, results);
    });
    Batches::for_each_group(count, [&](int64_t group, int64_t begin, int64_t end) {
      finish_outputs(shape, output, first, begin, end, results,
                     p.y_stats.stats ? sums.of(group) : nullptr);
    });
  });
  sums.store_stats<M>(p);
}

template <typename T, typename M = Math<T>>
void backward_as(const BackwardParams& p) {
  const Shape& shape = p.shape;
  const Batches batches(shape);
  const Spectra<M> filter(p.workspace, shape.outputs, shape.inputs);
  // With one batch, the filter's gradient is done before the filter is needed.
  const Spectra<M> filter_grad(batches.is_single() ? filter.data : filter.end(), shape.outputs,
                               shape.inputs);
  const Spectra<M> patches(filter_grad.end(), batches.capacity(), shape.outputs);
  // The input's tiles, until the filter's gradient has used them. Then the gradient of the input.
  const Spectra<M> tiles(patches.end(), batches.capacity(), shape.inputs);
  const InputReader<T, kTile> input(p.input, shape.inputs);
  const GradReader<T, kTile> grad(p.grad);
  const InputGradWriter<T, kTile> dx(p, input);
  GroupSums sums(batches.groups(), shape.inputs);

  batches.for_each([&](int64_t first, int64_t count) {
    Batches::for_each_group(count, [&](int64_t, int64_t begin, int64_t end) {
      put_tiles<FromPatch, kPatch>(grad, shape, shape.outputs, first, begin, end, patches);
      if (p.dfilter)
        put_tiles<FromTile, kTile>(input, shape, shape.inputs, first, begin, end, tiles);
    });
    if (p.dfilter) {
      multiply_points<T>([&](int point) {
        return Product<M>{.rows = shape.outputs,
                          .columns = shape.inputs,
                          .depth = count,
                          .a = patches.matrix(point),
                          .a_row_step = 1,
                          .a_depth_step = patches.pitch,
                          .b = tiles.matrix(point),
                          .b_pitch = tiles.pitch,
                          .c = filter_grad.matrix(point),
                          .c_pitch = filter_grad.pitch,
                          .accumulate = first > 0};
      });
      if (first + count == batches.tiles()) take_filter_grad(p, filter_grad);
    }
    if (!p.dx) return;
    if (first == 0) put_mirrored_filter(p, filter);
    multiply_points<T>([&](int point) {
      return filtering(point, count, shape.outputs, shape.inputs, patches, filter, tiles);
    });
    Batches::for_each_group(count, [&](int64_t group, int64_t begin, int64_t end) {
      finish_input_grads(shape, dx, first, begin, end, tiles, sums.of(group));
    });
  });
  sums.store_grad_sums<M>(p);
}

int64_t spectra_size(int64_t rows, int64_t columns) { return Spectra<float>::size(rows, columns); }

int64_t prepared_size(Context, const Shape& shape) { return spectra_size(shape.inputs, shape.outputs); }

int64_t forward_workspace(const Shape& shape) {
  const int64_t rows = Batches(shape).capacity();
  return spectra_size(rows, shape.inputs) + spectra_size(rows, shape.outputs);
}

int64_t backward_workspace(const Shape& shape) {
  const int filters = Batches(shape).is_single() ? 1 : 2;
  return filters * spectra_size(shape.outputs, shape.inputs) + forward_workspace(shape);
}

void prepare(Context context, const FilterParams& p) {
  context.dtype == Dtype::kFloat64 ? transform_filter_as<double>(p) : transform_filter_as<float>(p);
}

void forward(Context context, const ForwardParams& p) {
  dispatch_dtype<BFloat16, BFloat16>(context.dtype, [&](auto x) { forward_as<decltype(x)>(p); });
}

void backward(Context context, const BackwardParams& p) {
  dispatch_dtype<BFloat16, BFloat16>(context.dtype, [&](auto x) { backward_as<decltype(x)>(p); });
}

}  // namespace

const Algorithm kAlgorithm = {prepared_size, backward_workspace,
                              prepare,       forward,           backward};

}  // namespace fusedet::winograd
