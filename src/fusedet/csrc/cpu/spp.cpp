// Each pixel is visited once, and its run updates or reads its window at every level. The loops
// over channels are plain ones that the compiler vectorises.
#include "kernels/spp.h"

#include <limits>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "cpu/vec.h"

namespace fusedet::spp {
namespace {

// Few enough that the windows in use stay in the L1 cache.
constexpr int64_t kSliceChannels = 256;
// The most that are summed in Math<T> before their sum moves to double.
constexpr int kRunPixels = 16;

// Some channels of one image, with a table [bin][channel] of values for them.
class Slice {
 public:
  int64_t image, first, count;

  Slice(const Pyramid& shape, int64_t task)
      : image(task / ceil_div(shape.channels, kSliceChannels)),
        first(task % ceil_div(shape.channels, kSliceChannels) * kSliceChannels),
        count(std::min(kSliceChannels, shape.channels - first)),
        shape_(shape),
        bins_(shape.levels) {
    for (int level = 0; level < shape.levels; ++level) {
      const Windows across(shape.columns, level);
      for (int column = 0; column < shape.columns; ++column)
        window_columns_.push_back(across.containing(column));
    }
  }

  int64_t table_size() const { return shape_.bins() * count; }

  // Calls body(level, cell, its place in the table, its first pixel, its number of pixels).
  template <typename Body>
  void for_each_window(const Body& body) const {
    for (int level = 0; level < shape_.levels; ++level) {
      const Windows down(shape_.rows, level), across(shape_.columns, level);
      for (int cell = 0; cell < 1 << 2 * level; ++cell) {
        const int i = cell >> level, j = cell % (1 << level);
        body(level, cell, (bins_before(level) + cell) * count,
             down.begin(i) * shape_.columns + across.begin(j), down.length(i) * across.length(j));
      }
    }
  }

  // Calls body(first pixel, its offset in x, pixels, each level's place in the table) in row-major
  // order, for runs of neighbours that share all their windows.
  template <typename Body>
  FUSEDET_INLINE void for_each_run(const Body& body) {
    std::vector<int64_t> row_bins(shape_.levels);
    for (int row = 0; row < shape_.rows; ++row) {
      for (int level = 0; level < shape_.levels; ++level) {
        row_bins[level] =
            bins_before(level) + (Windows(shape_.rows, level).containing(row) << level);
      }
      for (int column = 0, length; column < shape_.columns; column += length) {
        length = std::min(kRunPixels, shape_.columns - column);
        for (int level = 0; level < shape_.levels; ++level) {
          const int* windows = &window_columns_[int64_t(level) * shape_.columns + column];
          bins_[level] = (row_bins[level] + windows[0]) * count;
          while (windows[length - 1] != windows[0]) --length;
        }
        const int pixel = row * shape_.columns + column;
        body(pixel, (image * shape_.rows * shape_.columns + pixel) * shape_.channels + first,
             length, bins_);
      }
    }
  }

 private:
  Pyramid shape_;
  std::vector<int64_t> bins_;
  std::vector<int> window_columns_;
};

// Keeps memory busy while this pixel's windows are worked on.
template <typename T>
FUSEDET_INLINE void prefetch_later_pixel(const void* tensor, int64_t offset, int64_t channels,
                                         int64_t count) {
  constexpr int kPixelsAhead = 4;
  Prefetch(static_cast<const T*>(tensor) + offset + kPixelsAhead * channels, count * sizeof(T), 1)
      .step();
}

template <typename Body>
void for_each_slice(const Pyramid& shape, const Body& body) {
  const int64_t elements =
      int64_t(shape.rows) * shape.columns * std::min(shape.channels, kSliceChannels);
  parallel_for(shape.batch * ceil_div(shape.channels, kSliceChannels),
               ceil_div(kGrainElements, elements), [&](int64_t begin, int64_t end) {
                 for (int64_t task = begin; task < end; ++task) body(Slice(shape, task));
               });
}

template <typename M>
FUSEDET_INLINE void raise_maxima(const M* __restrict values, int32_t pixel, int64_t count,
                                 M* __restrict best, int32_t* __restrict where) {
  for (int64_t c = 0; c < count; ++c) {
    const bool takes_over = exceeds(values[c], best[c]);
    best[c] = takes_over ? values[c] : best[c];
    where[c] = takes_over ? pixel : where[c];
  }
}

template <typename Value, typename Sum>
FUSEDET_INLINE void add_to(const Value* __restrict values, int64_t count, Sum* __restrict sums) {
  for (int64_t c = 0; c < count; ++c) sums[c] += values[c];
}

template <typename M>
FUSEDET_INLINE void add_where_maximal(const M* __restrict grads, const int32_t* __restrict where,
                                      int32_t pixel, int64_t count, M* __restrict sums) {
  for (int64_t c = 0; c < count; ++c) {
    const M grad = grads[c];
    sums[c] += where[c] == pixel ? grad : M(0);
  }
}

template <typename T>
void forward_slice(const ForwardParams& p, Slice slice) {
  using M = Math<T>;
  const int64_t count = slice.count, table = slice.table_size();
  std::vector<M> best(p.argmax ? table : 0, -std::numeric_limits<M>::infinity());
  std::vector<int32_t> where(best.size());
  std::vector<double> sums(table - best.size());
  if (p.argmax) {
    slice.for_each_window([&](int, int, int64_t bin, int first_pixel, int pixels) {
      std::fill_n(&where[bin], count, pixels ? first_pixel : -1);
    });
  }
  alignas(64) M values[kSliceChannels];
  slice.for_each_run(
      [&](int pixel, int64_t offset, int length, const std::vector<int64_t>& bins) FUSEDET_LAMBDA {
        for (int i = 0; i < length; ++i, offset += p.shape.channels) {
          prefetch_later_pixel<T>(p.x, offset, p.shape.channels, count);
          const bool adds = !p.argmax && i > 0;
          for_each_vector(count, [&](int64_t c, int n) FUSEDET_LAMBDA {
            const Vec<M> value = load(static_cast<const T*>(p.x) + offset + c, n);
            store(values + c, adds ? load(values + c) + value : value);
          });
          if (!p.argmax) continue;
          for (const int64_t bin : bins)
            raise_maxima(values, pixel + i, count, &best[bin], &where[bin]);
        }
        if (p.argmax) return;
        for (const int64_t bin : bins) add_to(values, count, &sums[bin]);
      });
  slice.for_each_window([&](int level, int cell, int64_t bin, int, int pixels) {
    for (int64_t c = 0; c < count; ++c) {
      const M pooled = pixels == 0 ? M(0) : p.argmax ? best[bin + c] : M(sums[bin + c] / pixels);
      store_one(static_cast<T*>(p.y) + p.shape.y_index(slice.image, level, cell, slice.first + c),
                pooled);
    }
    if (p.argmax)
      std::copy_n(&where[bin], count,
                  p.argmax + p.shape.argmax_index(slice.image, level, cell, slice.first));
  });
}

template <typename T>
void backward_slice(const BackwardParams& p, Slice slice) {
  using M = Math<T>;
  const int64_t count = slice.count;
  std::vector<M> grads(slice.table_size());
  std::vector<int32_t> where(p.argmax ? grads.size() : 0);
  slice.for_each_window([&](int level, int cell, int64_t bin, int, int pixels) {
    for (int64_t c = 0; c < count && pixels > 0; ++c) {
      const M grad = load_one(static_cast<const T*>(p.dy) +
                              p.shape.y_index(slice.image, level, cell, slice.first + c));
      grads[bin + c] = p.argmax ? grad : grad / pixels;
    }
    if (p.argmax)
      std::copy_n(p.argmax + p.shape.argmax_index(slice.image, level, cell, slice.first), count,
                  &where[bin]);
  });
  alignas(64) M sums[kSliceChannels];
  slice.for_each_run(
      [&](int pixel, int64_t offset, int length, const std::vector<int64_t>& bins) FUSEDET_LAMBDA {
        for (int i = 0; i < length; ++i, offset += p.shape.channels) {
          prefetch_later_pixel<T>(p.dx, offset, p.shape.channels, count);
          if (p.argmax || i == 0) {  // An average gives a run's pixels the same gradient.
            for (int64_t c = 0; c < count; c += kWidth) store(sums + c, Vec<M>{});
            for (const int64_t bin : bins) {
              p.argmax ? add_where_maximal(&grads[bin], &where[bin], pixel + i, count, sums)
                       : add_to(&grads[bin], count, sums);
            }
          }
          for_each_vector(count, [&](int64_t c, int n) FUSEDET_LAMBDA {
            store(static_cast<T*>(p.dx) + offset + c, load(sums + c), n);
          });
        }
      });
}

}  // namespace

void forward(Context context, const ForwardParams& p) {
  dispatch(context, [&](auto element) {
    for_each_slice(p.shape,
                   [&](Slice slice) { forward_slice<decltype(element)>(p, std::move(slice)); });
  });
}

void backward(Context context, const BackwardParams& p) {
  dispatch(context, [&](auto element) {
    for_each_slice(p.shape,
                   [&](Slice slice) { backward_slice<decltype(element)>(p, std::move(slice)); });
  });
}

}  // namespace fusedet::spp
