// Small matrix products on one thread, for operands that were laid out to suit them.
#pragma once

#include "cpu/vec.h"

namespace fusedet {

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

  void skip_rows(int64_t count) {
    rows -= count;
    a += count * a_row_step;
    c += count * c_pitch;
  }

  void skip_columns(int64_t count) {
    columns -= count;
    b += count;
    c += count;
  }
};

// Meanwhile it draws the operands of `next`, which may be null, into the cache.
template <typename M>
void multiply(const Product<M>& product, const Product<M>* next);

// The same with each row of a and each column of b scaled and rounded to 13 bits, where the CPU
// multiplies 16-bit integers twice as fast. One of a's steps is 1, along a multiple of kWidth.
void multiply_rounded(const Product<float>& product, const Product<float>* next);

}  // namespace fusedet
