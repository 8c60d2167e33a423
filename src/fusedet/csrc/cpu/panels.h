// A matrix that is laid out to be the b of many products.
#pragma once

#include "cpu/matmul.h"
#include "cpu/pairs.h"
#include "cpu/parallel.h"

namespace fusedet {

constexpr int64_t kPanelColumns = 4 * kWidth;

// The words of T that hold rows `row` and on, from a function that gives a row's values.
template <typename T, typename Read>
FUSEDET_INLINE Vec<Math<T>> words_down(int64_t row, int64_t rows, const Read& read) {
  if constexpr (kPerWord<T> == 1) {
    return read(row);
  } else {
    return std::bit_cast<Vec<float>>(
        paired(read(row), row + 1 < rows ? read(row + 1) : Vec<float>{}));
  }
}

// A matrix [depth, columns] of T in panels of like widths, each of which is dense in memory.
template <typename T>
struct Panels {
  using M = Math<T>;

  M* const data;
  const int64_t depth, columns, words, count, width;

  Panels(const void* memory, int64_t depth, int64_t columns)
      : data(static_cast<M*>(const_cast<void*>(memory))),
        depth(depth),
        columns(columns),
        words(ceil_div(depth, kPerWord<T>)),
        count(ceil_div(columns, kPanelColumns)),
        width(round_up(ceil_div(columns, count), kWidth)) {}

  int64_t size() const { return count * words * width; }
  int64_t columns_of(int64_t panel) const { return std::min(width, columns - panel * width); }
  M* at(int64_t panel, int64_t k) const { return data + (panel * words + k / kPerWord<T>)*width; }

  // Of the rows of `a` with `values` rows of a panel from k on. c's rows are kPanelColumns apart.
  Product<M> product(const T* a, int64_t pitch, int64_t rows, int64_t panel, int64_t k,
                     int64_t values, M* c) const {
    return {.rows = rows,
            .columns = round_up(columns_of(panel), kWidth),
            .depth = ceil_div(values, kPerWord<T>),
            .a = reinterpret_cast<const M*>(a),
            .a_row_step = pitch / kPerWord<T>,
            .a_depth_step = 1,
            .b = at(panel, k),
            .b_pitch = width,
            .c = c,
            .c_pitch = kPanelColumns,
            .accumulate = k > 0};
  }

  // Takes row k from row_of(k).
  template <typename RowOf>
  void fill(const RowOf& row_of) const {
    constexpr int kRun = kWidth * kPerWord<T>;
    parallel_for(ceil_div(depth, kRun), grain(kRun * columns), [&](int64_t begin, int64_t end) {
      for (int64_t first = begin * kRun; first < end * kRun; first += kRun) {
        const int64_t rows = std::min<int64_t>(kRun, depth - first);
        const M* starts[kRun];
        for (int k = 0; k < rows; ++k) starts[k] = row_of(first + k);
        for (int64_t c = 0; c < count * width; c += kWidth) {
          const int lanes = std::clamp<int64_t>(columns - c, 0, kWidth);
          M* target = at(c / width, first) + c % width;
          for (int k = 0; k < rows; k += kPerWord<T>, target += width) {
            store(target, words_down<T>(k, rows, [&](int64_t row) FUSEDET_LAMBDA {
                    __builtin_prefetch(starts[row] + c + 4 * kWidth, 0, 2);
                    return load(starts[row] + c, lanes);
                  }));
          }
        }
      }
    });
  }

  // Takes column j from row j of a dense matrix, times scales[j].
  void fill_transposed(const M* matrix, const M* scales) const {
    parallel_for(count * width / kWidth, grain(kWidth * depth), [&](int64_t begin, int64_t end) {
      for (int64_t c = begin * kWidth; c < end * kWidth; c += kWidth) {
        for (int64_t k = 0; k < depth; k += kWidth * kPerWord<T>) {
          M* const target = at(c / width, k) + c % width;
          const auto read = [&](int i) FUSEDET_LAMBDA {
            if (c + i >= columns) return Vec<M>{};
            return words_along(matrix + (c + i) * depth + k, depth - k, scales[c + i]);
          };
          transpose(read, [&](int word, const Vec<M>& values) FUSEDET_LAMBDA {
            if (k + word * kPerWord<T> < depth) store(target + word * width, values);
          });
        }
      }
    });
  }

 private:
  static int64_t grain(int64_t values) { return ceil_div(4 * kGrainElements, values); }

  static FUSEDET_INLINE Vec<M> words_along(const M* row, int64_t left, M scale) {
    T values[kWidth * kPerWord<T>];
    for (int i = 0; i < kWidth * kPerWord<T>; i += kWidth) {
      __builtin_prefetch(row + i + 8 * kWidth, 0, 2);
      const Vec<M> part = load(row + i, std::clamp<int64_t>(left - i, 0, kWidth));
      store<Subnormals::kMayVanish>(values + i, part * Vec<M>::all(scale));
    }
    return std::bit_cast<Vec<M>>(values);
  }
};

}  // namespace fusedet
