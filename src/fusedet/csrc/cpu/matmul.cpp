// A block of c stays in registers while a block of b, which stays in the L1 cache, passes by.
#include "cpu/matmul.h"

namespace fusedet {
namespace {

constexpr int kRows = 6;
// Also the length of the runs that are summed apart, which keeps rounding errors small.
constexpr int64_t kDepth = 64;
constexpr int64_t kLine = 64;

// The vectors across a block of c: it takes 24 of 32 registers, or 12 of 16.
template <typename M>
constexpr int kVectors = kRegisterBytes == 64 ? 4 / Vec<M>::kParts : 1;

// The memory that the next product will touch, handed out a few lines at a time.
class Upcoming {
 public:
  template <typename M>
  explicit Upcoming(const Product<M>* next) {
    if (!next) return;
    add(next->b, next->depth * next->b_pitch);
    add(next->a, std::max(next->rows * next->a_row_step, next->depth * next->a_depth_step));
    add(next->c, next->rows * next->c_pitch);
  }

  // Null once all is handed out.
  const char* take(int64_t lines) {
    while (count_ > 0 && ranges_[count_ - 1].begin >= ranges_[count_ - 1].end) --count_;
    if (count_ == 0) return nullptr;
    ranges_[count_ - 1].begin += lines * kLine;
    return reinterpret_cast<const char*>(ranges_[count_ - 1].begin - lines * kLine);
  }

 private:
  template <typename M>
  void add(const M* start, int64_t size) {
    ranges_[count_++] = {uintptr_t(start), uintptr_t(start + size)};
  }

  struct {
    uintptr_t begin, end;
  } ranges_[3];
  int count_ = 0;
};

template <typename M, int kHeight, int kAcross>
void multiply_block(const Product<M>& p, const char* ahead) {
  Vec<M> sums[kHeight][kAcross] = {};
  const M *a = p.a, *b = p.b;
  for (int64_t k = 0; k < p.depth; ++k, a += p.a_depth_step, b += p.b_pitch) {
    __builtin_prefetch(ahead + k * kLine, 0, 2);
    Vec<M> row[kAcross];
#pragma GCC unroll 4
    for (int j = 0; j < kAcross; ++j) row[j] = load(b + j * kWidth);
#pragma GCC unroll 6
    for (int i = 0; i < kHeight; ++i) {
      const auto factor = Vec<M>::all(a[i * p.a_row_step]);
#pragma GCC unroll 4
      for (int j = 0; j < kAcross; ++j) sums[i][j] += factor * row[j];
    }
  }
  M* const c = p.c;
  const int64_t pitch = p.c_pitch;
  const bool accumulate = p.accumulate;
#pragma GCC unroll 6
  for (int i = 0; i < kHeight; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kAcross; ++j) {
      M* target = c + i * pitch + j * kWidth;
      store(target, accumulate ? load(target) + sums[i][j] : sums[i][j]);
    }
  }
}

// All rows of a product that is at most one block wide and deep.
template <typename M, int kAcross = kVectors<M>>
void multiply_strip(Product<M> p, Upcoming& upcoming) {
  if constexpr (kAcross > 1) {
    if (p.columns < kAcross * kWidth) return multiply_strip<M, kAcross - 1>(p, upcoming);
  }
  while (p.rows > 0) {
    const char* ahead = upcoming.take(p.depth);
    if (!ahead) ahead = reinterpret_cast<const char*>(p.b);
    const int height = p.rows >= kRows && p.rows != 8 ? kRows
                       : p.rows >= 4                  ? 4
                       : p.rows >= 2                  ? 2
                                                      : 1;
    (height == kRows ? multiply_block<M, kRows, kAcross>
     : height == 4   ? multiply_block<M, 4, kAcross>
     : height == 2   ? multiply_block<M, 2, kAcross>
                     : multiply_block<M, 1, kAcross>)(p, ahead);
    p.rows -= height;
    p.a += height * p.a_row_step;
    p.c += height * p.c_pitch;
  }
}

}  // namespace

template <typename M>
void multiply(const Product<M>& product, const Product<M>* next) {
  Upcoming upcoming(next);
  for (int64_t column = 0, columns; column < product.columns; column += columns) {
    // Strips of like widths, since a narrow last one would leave most registers idle.
    const int64_t left = (product.columns - column) / kWidth;
    columns = ceil_div(left, ceil_div(left, kVectors<M>)) * kWidth;
    for (int64_t k = 0; k < product.depth; k += kDepth) {
      Product<M> strip = product;
      strip.columns = columns;
      strip.depth = std::min(kDepth, product.depth - k);
      strip.a += k * product.a_depth_step;
      strip.b += k * product.b_pitch + column;
      strip.c += column;
      strip.accumulate |= k > 0;
      multiply_strip(strip, upcoming);
    }
  }
}

template void multiply(const Product<float>&, const Product<float>*);
template void multiply(const Product<double>&, const Product<double>*);

}  // namespace fusedet
