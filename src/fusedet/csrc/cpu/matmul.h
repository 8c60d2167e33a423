// Small matrix products on one thread, for operands that were laid out to suit them.
#pragma once

#include "cpu/prefetch.h"
#include "cpu/vec.h"

namespace fusedet {

// The values of type T in a word of type Math<T>: two neighbours along the depth, in bfloat16.
template <typename T>
constexpr int kPerWord = sizeof(Math<T>) / sizeof(T);

// c = a b, or c += a b. `columns` is a multiple of kWidth.
template <typename M>
struct Product {
  int64_t rows = 0, columns = 0, depth = 0;
  const M* a = nullptr;
  int64_t a_row_step = 0, a_depth_step = 0;
  const M* b = nullptr;
  int64_t b_pitch = 0;
  M* c = nullptr;
  int64_t c_pitch = 0;
  bool accumulate = false;
  const M* bias = nullptr;  // If there is one, c gets it, and is then kept within the bounds.
  Bounds<M> bounds = {};

  void skip_rows(int64_t count) {
    rows -= count;
    a += count * a_row_step;
    c += count * c_pitch;
  }

  void skip_columns(int64_t count) {
    columns -= count;
    b += count;
    c += count;
    if (bias) bias += count;
  }
};

// a and b hold words of T, and the depth counts those. Meanwhile it asks for all of `upcoming`.
template <typename T>
void multiply(const Product<Math<T>>& product, Upcoming upcoming = {});

// Where the CPU multiplies 16-bit integers twice as fast as floats, each row of a and each column
// of b can be scaled and rounded to 13 bits. A word then holds two of them.
#if defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
constexpr bool kHasIntegerProducts = true;
#else
constexpr bool kHasIntegerProducts = false;
#endif

// A matrix of floats, or of their words. The depth is at most kRoundedDepth values.
struct Rounding {
  const float* values;
  int64_t pitch, depth, count;  // the count is of a's rows, or of b's columns
  float* words;                 // may be `values`
  int64_t words_pitch;
  float* scales;
};

constexpr int64_t kRoundedDepth = 128;

// The words along a depth that is a multiple of kWidth.
inline int64_t rounded_words(int64_t depth) { return round_up(depth / 2, kWidth); }

// The depth runs along the rows, or down the columns. Values k and k + half share a word.
void round_rows(Rounding matrix, int64_t half);
void round_columns(Rounding matrix, int64_t half);

void multiply_rounded(const Product<float>& words, const float* row_scales,
                      const float* column_scales, Upcoming upcoming);

}  // namespace fusedet
