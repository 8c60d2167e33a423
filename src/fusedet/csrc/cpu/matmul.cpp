#include "cpu/matmul_blocks.h"
#include "cpu/pairs.h"

namespace fusedet {
namespace {

template <typename T, typename M>
FUSEDET_INLINE Vec<M> add_products(Vec<M> sum, const Vec<M>& a, const Vec<M>& b) {
  if constexpr (kPerWord<T> == 1) {
    return Vec<M>::from_parts(
        [&](int i) FUSEDET_LAMBDA { return multiply_add(a.parts[i], b.parts[i], sum.parts[i]); });
  } else {
#ifdef __AVX512BF16__
    // GCC 12 spills around the intrinsic.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.parts[0]) : "v"(a.parts[0]), "v"(b.parts[0]));
    return sum;
#else
    Vec<M> a_low, a_high, b_low, b_high;
    unpair(std::bit_cast<Pairs>(a), a_low, a_high);
    unpair(std::bit_cast<Pairs>(b), b_low, b_high);
    return add_products<M>(add_products<M>(sum, a_low, b_low), a_high, b_high);
#endif
  }
}

template <typename T, int kHeight, int kAcross, typename M>
__attribute__((noinline)) void multiply_block(const Product<M>& p) {
  Vec<M> sums[kHeight][kAcross] = {};
  const M *a = p.a, *b = p.b;
  for (int64_t k = 0; k < p.depth; ++k, a += p.a_depth_step, b += p.b_pitch) {
    Vec<M> row[kAcross];
#pragma GCC unroll 4
    for (int j = 0; j < kAcross; ++j) row[j] = load(b + j * kWidth);
#pragma GCC unroll 6
    for (int i = 0; i < kHeight; ++i) {
      const auto factor = Vec<M>::all(load_one(a + i * p.a_row_step));
#pragma GCC unroll 4
      for (int j = 0; j < kAcross; ++j) sums[i][j] = add_products<T>(sums[i][j], factor, row[j]);
    }
  }
  const auto for_each_sum = [&, c = p.c, pitch = p.c_pitch](const auto& body) FUSEDET_LAMBDA {
#pragma GCC unroll 6
    for (int i = 0; i < kHeight; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kAcross; ++j) body(sums[i][j], c + i * pitch + j * kWidth, j * kWidth);
    }
  };
  if (p.accumulate) for_each_sum([](Vec<M>& sum, M* c, int) FUSEDET_LAMBDA { sum += load(c); });
  if (p.bias) {
    for_each_sum([&](Vec<M>& sum, M*, int column)
                     FUSEDET_LAMBDA { sum = p.bounds(sum + load(p.bias + column)); });
  }
  for_each_sum([](Vec<M>& sum, M* c, int) FUSEDET_LAMBDA { store(c, sum); });
}

}  // namespace

template <typename T>
void multiply(const Product<Math<T>>& product, Upcoming upcoming) {
  using M = Math<T>;
  multiply_in_blocks<M>(product, upcoming, []<int kHeight, int kAcross>(const Product<M>& p) {
    multiply_block<T, kHeight, kAcross>(p);
  });
}

template void multiply<float>(const Product<float>&, Upcoming);
template void multiply<double>(const Product<double>&, Upcoming);
template void multiply<BFloat16>(const Product<float>&, Upcoming);

}  // namespace fusedet
