// Small matrix products on one thread, for operands that were laid out to suit them.
#pragma once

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

// Memory that is needed soon, which products draw into the cache a few lines at a time.
class Upcoming {
 public:
  static constexpr int kRanges = 6;
  static constexpr int64_t kLine = 64;

  // Replaces a range. Those with lower numbers go first.
  template <typename T>
  void set(int range, const T* start, int64_t count) {
    ranges_[range] = {uintptr_t(start), uintptr_t(start) + (start ? count * sizeof(T) : 0)};
  }

  // Null once all is handed out.
  const char* take(int64_t lines) {
    for (auto& [begin, end] : ranges_) {
      if (begin < end) return reinterpret_cast<const char*>((begin += lines * kLine) - lines * kLine);
    }
    return nullptr;
  }

 private:
  struct {
    uintptr_t begin, end;
  } ranges_[kRanges] = {};
};

// a and b hold words of T, and the depth counts those.
template <typename T>
void multiply(const Product<Math<T>>& product, Upcoming& upcoming);

// The same with each row of a and each column of b scaled and rounded to 13 bits, where the CPU
// multiplies 16-bit integers twice as fast. One of a's steps is 1, along a multiple of kWidth.
void multiply_rounded(const Product<float>& product, Upcoming& upcoming);

}  // namespace fusedet
