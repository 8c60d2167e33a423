#include "cpu/matmul_blocks.h"

namespace fusedet {
namespace {

template <typename M, int kHeight, int kAcross>
__attribute__((noinline)) void multiply_block(const Product<M>& p, const char* ahead) {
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

}  // namespace

template <typename M>
void multiply(const Product<M>& product, const Product<M>* next) {
  multiply_in_blocks<M>(product, Upcoming(next),
                        []<int kHeight, int kAcross>(const Product<M>& p, const char* ahead) {
                          multiply_block<M, kHeight, kAcross>(p, ahead);
                        });
}

template void multiply(const Product<float>&, const Product<float>*);
template void multiply(const Product<double>&, const Product<double>*);

}  // namespace fusedet
