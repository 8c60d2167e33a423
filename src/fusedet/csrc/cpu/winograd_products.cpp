#include "cpu/winograd_products.h"

namespace fusedet::winograd {
namespace {

constexpr int kFilterSize = kTaps * kTaps;
// The outputs in a block of the filter's gradient, whose spectra stay in the L2 cache.
constexpr int64_t kGradOutputs = 96;

template <typename T>
constexpr bool kInIntegers = kHasIntegerProducts && std::is_same_v<T, BFloat16>;

// A block of a filter's spectra has this many rows of words, and in integers one more of scales.
constexpr int64_t kBlockWords = 64;

template <typename T>
constexpr int64_t kBlockDepth = kInIntegers<T> ? kRoundedDepth : kBlockWords;

template <typename T, typename M>
void multiply_point(const Product<M>& product, const M* row_scales, const M* column_scales,
                    Upcoming upcoming) {
  if constexpr (kInIntegers<T>) {
    multiply_rounded(product, row_scales, column_scales, upcoming);
  } else {
    multiply<M>(product, upcoming);
  }
}

template <typename Body>
void for_each_point(const Body& body) {
  parallel_for(kPoints, 1, [&](int64_t begin, int64_t end) {
    for (int64_t point = begin; point < end; ++point) body(point);
  });
}

// The weights of the filter's rows in each row of the points.
constexpr double kRowWeights[kPatch][kTaps] = {{1, 0, 0},
                                               {kWeightA, kWeightA * kA, kWeightA * kA2},
                                               {kWeightA, -kWeightA * kA, kWeightA * kA2},
                                               {kWeightB, kWeightB * kB, kWeightB * kB2},
                                               {kWeightB, -kWeightB * kB, kWeightB * kB2},
                                               {0, 0, 1}};

template <typename M>
FUSEDET_INLINE Line<M, kPatch> row_of_points(const M* taps, int64_t tap_step, int row) {
  Line<M, kTaps> line;
#pragma GCC unroll 3
  for (int j = 0; j < kTaps; ++j) {
    const auto tap = [&](int i) FUSEDET_LAMBDA { return load(taps + (i * kTaps + j) * tap_step); };
    const auto& weights = kRowWeights[row];
    line[j] = row == 0            ? tap(0)
              : row == kPatch - 1 ? tap(2)
                                  : weights[0] * tap(0) + weights[1] * tap(1) + weights[2] * tap(2);
  }
  return FromFilter::of(line);
}

}  // namespace

template <typename T>
int64_t Filter<T>::blocks() const {
  return ceil_div(panels_.depth, kBlockDepth<T>);
}

template <typename T>
int64_t Filter<T>::point_size() const {
  return odd_pitch((kBlockWords + 1) * panels_.width);
}

template <typename T>
int64_t Filter<T>::size(int64_t depth, int64_t columns) {
  const Filter filter(depth, columns);
  if (!filter.is_stored()) return kFilterSize * filter.panels_.size();
  return filter.panels_.count * filter.blocks() * kPoints * filter.point_size();
}

template <typename T>
void Filter<T>::take_transposed(const M* panels) {
  taps_ = panels;
  depth_step_ = panels_.width;
  tap_step_ = panels_.depth * depth_step_;
  panel_step_ = kFilterSize * tap_step_;
}

template <typename T>
void Filter<T>::prepare(const FilterParams& p) {
  Filter filter(p.shape.inputs, p.shape.outputs);
  const void* memory =
      filter.is_stored() ? scratch<M>(4, kFilterSize * filter.panels_.size()) : p.prepared;
  const Panels<M> taps(memory, kFilterSize * p.shape.inputs, p.shape.outputs);
  const std::vector<M> scales = batch_norm::forward_table<M>(p.folded, p.shape.outputs).scale;
  taps.fill_transposed(static_cast<const M*>(p.filter), scales.data());
  if (!filter.is_stored()) return;
  filter.take_transposed(taps.data);
  std::fill_n(static_cast<M*>(p.prepared), Filter<float>::size(p.shape.inputs, p.shape.outputs),
              M(0));  // no leftovers
  filter.store_spectra(static_cast<M*>(p.prepared));
}

template <typename T>
Filter<T> Filter<T>::prepared(const Shape& shape, const void* memory) {
  Filter filter(shape.inputs, shape.outputs);
  filter.take_transposed(static_cast<const M*>(memory));
  filter.spectra_ = filter.is_stored() ? filter.taps_ : nullptr;
  return filter;
}

template <typename T>
Filter<T> Filter<T>::mirrored(const Shape& shape, const void* taps, M* memory) {
  Filter filter(shape.outputs, shape.inputs);
  filter.taps_ = static_cast<const M*>(taps) + (kFilterSize - 1) * shape.inputs;
  filter.tap_step_ = -shape.inputs;
  filter.depth_step_ = kFilterSize * shape.inputs;
  filter.panel_step_ = filter.panels_.width;
  if (memory && filter.is_stored()) filter.store_spectra(memory);
  return filter;
}

template <typename T>
void Filter<T>::store_spectra(M* memory) {
  parallel_for(panels_.count * blocks() * kPatch, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t block = task / kPatch;
      transform_row(block / blocks(), block % blocks(), task % kPatch,
                    memory + task * kPatch * point_size());
    }
  });
  spectra_ = memory;
}

template <typename T>
void Filter<T>::transform_row(int64_t panel, int64_t block, int row, M* points) const {
  const int64_t first = block * kBlockDepth<T>,
                depth = std::min(kBlockDepth<T>, panels_.depth - first);
  const int64_t width = panels_.width, columns = panels_.columns_of(panel), size = point_size();
  const M* const taps = taps_ + panel * panel_step_ + first * depth_step_;
  const auto put = [&, step = depth_step_, tap_step = tap_step_](int64_t k, int64_t c, M* target,
                                                                 int64_t apart) FUSEDET_LAMBDA {
    const Line<M, kPatch> line = row_of_points(taps + k * step + c, tap_step, row);
#pragma GCC unroll 6
    for (int j = 0; j < kPatch; ++j) store(target + j * apart, line[j]);
  };
  if constexpr (kInIntegers<T>) {
    constexpr int64_t kApart = (kRoundedDepth + 1) * kWidth;
    M* const strip = scratch<M>(0, kPatch * kApart);
    for (int64_t c = 0; c < columns; c += kWidth) {
      for (int64_t k = 0; k < depth; ++k) put(k, c, strip + k * kWidth, kApart);
      for (int j = 0; j < kPatch; ++j) {
        M* const words = points + j * size + c;
        round_columns(
            {strip + j * kApart, kWidth, depth, kWidth, words, width, words + kBlockWords * width},
            rounded_words(depth));
      }
    }
  } else {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t c = 0; c < columns; c += kWidth) put(k, c, points + k * width + c, size);
    }
  }
}

template <typename T>
void Filter<T>::apply(Spectra<M> patches, Spectra<M> spare, const Batches::Batch& batch,
                      std::span<const Patch> images,
                      const std::function<void(const Results<M>&)>& finish) const {
  const int64_t count = batch.count;
  const auto depth_of = [&](int64_t block) {
    return std::min(kBlockDepth<T>, panels_.depth - block * kBlockDepth<T>);
  };
  const auto words_of = [&](int64_t block) {
    return kInIntegers<T> ? rounded_words(depth_of(block)) : depth_of(block);
  };
  M* const scales = scratch<M>(5, kPoints * blocks() * count);
  if constexpr (kInIntegers<T>) {
    for_each_point([&](int point) {
      for (int64_t block = 0, k = 0; block < blocks(); ++block, k += kRoundedDepth) {
        round_rows(
            {patches.matrix(point) + k, patches.pitch, depth_of(block), count,
             spare.matrix(point) + k, spare.pitch, scales + (point * blocks() + block) * count},
            words_of(block));
      }
    });
    patches = spare;
  }
  const int64_t wanted = ceil_div(batch.threads, panels_.count);
  const int64_t most = round_up(ceil_div(count, wanted), Batches::kGroup),
                parts = ceil_div(count, most);
  const int64_t tasks = parts * panels_.count, width = panels_.width, steps = blocks() * kPoints;
  parallel_for(tasks, 1, [&](int64_t begin, int64_t end) {
    const Spectra<M> results(scratch<M>(1, Spectra<M>::size(most, width)), most, width);
    M* const row_of_six = scratch<M>(2, kPatch * point_size());
    for (int64_t task = begin; task < end; ++task) {
      const int64_t panel = task % panels_.count, tile = task / panels_.count * most,
                    tiles = std::min(most, count - tile);
      for (int64_t step = 0; step < steps; ++step) {
        const int64_t block = step / kPoints, point = step % kPoints;
        const M* const a = patches.matrix(point) + tile * patches.pitch + block * kBlockDepth<T>;
        const M* const b = spectra_ ? spectra_ + (panel * steps + step) * point_size()
                                    : row_of_six + point % kPatch * point_size();
        Upcoming upcoming;
        if (spectra_) {
          upcoming.add({b + point_size(), words_of(block) * width});
        } else {
          if (point % kPatch == 0) transform_row(panel, block, point / kPatch, row_of_six);
          const int64_t next = panel * blocks() + block + 1, k = next % blocks() * kBlockDepth<T>;
          const M* const taps =
              taps_ + next / blocks() % panels_.count * panel_step_ + k * depth_step_;
          upcoming.add(
              Patch(taps + point / 4 * tap_step_, depth_of(next % blocks()), width, depth_step_)
                  .part(point % 4, 4));
        }
        for (const Patch& image : images)
          upcoming.add(image.part(task * steps + step, tasks * steps));
        multiply_point<T, M>({tiles, panels_.columns_of(panel), words_of(block), a, patches.pitch,
                              1, b, width, results.matrix(point), results.pitch, block > 0},
                             scales + (point * blocks() + block) * count + tile,
                             b + kBlockWords * width, upcoming);
      }
      Spectra<M> group = results;
      for (int64_t row = 0; row < tiles;
           row += Batches::kGroup, group.data += Batches::kGroup * group.pitch) {
        finish({group, tile + row, std::min(Batches::kGroup, tiles - row), panel * width,
                panels_.columns_of(panel)});
      }
    }
  });
}

template <typename T, typename M>
void add_filter_grad(const Shape& shape, Spectra<M> patches, Spectra<M> tiles,
                     const Batches::Batch& batch, std::span<const Patch> images, M* dfilter) {
  const int64_t count = batch.count, inputs = shape.inputs, outputs = shape.outputs,
                depth = kInIntegers<T> ? ceil_div(count, 2) : count;
  if constexpr (kInIntegers<T>) {
    for_each_point([&](int point) {
      for (const auto& [own, channels] : {std::pair(patches, outputs), std::pair(tiles, inputs)}) {
        round_columns({own.matrix(point), own.pitch, count, channels, own.matrix(point), own.pitch,
                       own.scales(point)},
                      depth);
      }
    });
  }
  const Panels<M> panels(nullptr, 1, inputs);
  const int64_t blocks = ceil_div(outputs, kGradOutputs),
                most = round_up(ceil_div(outputs, blocks), kWidth), tasks = blocks * panels.count;
  // A small filter's spectra are summed over the run, and transformed back only once.
  const int64_t size = Spectra<M>::size(most, panels.width);
  M* const kept = is_stored(inputs, outputs) ? scratch<M>(6, tasks * size) : nullptr;
  const bool accumulate = !kept && !batch.starts_run;
  parallel_for(tasks, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const Spectra<M> sums(kept ? kept + task * size : scratch<M>(1, size), most, panels.width);
      const int64_t o = task % blocks * most, rows = std::min(most, outputs - o);
      const int64_t c = task / blocks * panels.width, columns = panels.columns_of(task / blocks);
      M* const corner = dfilter + o * kFilterSize * inputs + c;
      for (int point = 0; point < kPoints; ++point) {
        Upcoming upcoming;
        upcoming.add({tiles.matrix(point + 1) + c, depth, columns, tiles.pitch});
        upcoming.add({patches.matrix(point + 1) + o, depth, rows, patches.pitch});
        upcoming.add(kept
                         ? Patch(sums.matrix(point + 1), rows, columns, sums.pitch)
                         : Patch(corner, rows * kFilterSize, columns, inputs).part(point, kPoints));
        for (const Patch& image : images)
          upcoming.add(image.part(task * kPoints + point, tasks * kPoints));
        multiply_point<T, M>({rows, columns, depth, patches.matrix(point) + o, 1, patches.pitch,
                              tiles.matrix(point) + c, tiles.pitch, sums.matrix(point), sums.pitch,
                              kept && !batch.starts_run},
                             patches.scales(point) + o, tiles.scales(point) + c, upcoming);
      }
      if (kept && !batch.ends_run) continue;
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t column = 0; column < columns; column += kWidth) {
          Square<M, kTaps> taps;
          sums.template take<ToFilter>(row, column, taps);
#pragma GCC unroll 9
          for (int tap = 0; tap < kFilterSize; ++tap) {
            M* const mirrored = corner + ((row + 1) * kFilterSize - 1 - tap) * inputs + column;
            const Vec<M>& value = taps[tap / kTaps][tap % kTaps];
            store(mirrored, accumulate ? load(mirrored) + value : value);
          }
        }
      }
    }
  });
}

#define FUSEDET_INSTANTIATE(T)                                                       \
  template class Filter<T>;                                                          \
  template void add_filter_grad<T>(const Shape&, Spectra<Math<T>>, Spectra<Math<T>>, \
                                   const Batches::Batch&, std::span<const Patch>, Math<T>*);
FUSEDET_INSTANTIATE(float)
FUSEDET_INSTANTIATE(double)
FUSEDET_INSTANTIATE(BFloat16)
#undef FUSEDET_INSTANTIATE

}  // namespace fusedet::winograd
