// A block of c stays in registers while a block of b, which stays in the L1 cache, passes by.
#pragma once

#include "cpu/matmul.h"

namespace fusedet {

constexpr int kRows = 6;
// Also the length of the runs that are summed apart, which keeps rounding errors small.
constexpr int64_t kDepth = 64;

// The vectors across a block of c: it takes 24 of 32 registers, or 12 of 16.
template <typename M>
constexpr int kVectors = kRegisterBytes == 64 ? 4 / Vec<M>::kParts : 1;

// a * b + c for one register. Left to itself, a compiler fuses it in only some of a block's places,
// and a row's bits would then depend on how the rows were divided among threads.
template <typename Register>
FUSEDET_INLINE Register multiply_add(Register a, Register b, Register c) {
  [[maybe_unused]] constexpr bool kIsSingle = sizeof(a[0]) == sizeof(float);
#if defined(__AVX512F__)
  if constexpr (kIsSingle)
    return _mm512_fmadd_ps(a, b, c);
  else
    return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
  if constexpr (kIsSingle)
    return _mm256_fmadd_ps(a, b, c);
  else
    return _mm256_fmadd_pd(a, b, c);
#else
  return a * b + c;
#endif
}

// All rows of a product that is at most one block wide and deep.
template <int kAcross, typename P, typename Core>
void multiply_strip(P p, Upcoming& upcoming, const Core& core) {
  if constexpr (kAcross > 1) {
    if (p.columns < kAcross * kWidth) return multiply_strip<kAcross - 1>(p, upcoming, core);
  }
  while (p.rows > 0) {
    upcoming.step();
    const auto run = [&]<int kHeight>() FUSEDET_LAMBDA {
      core.template operator()<kHeight, kAcross>(p);
      p.skip_rows(kHeight);
    };
    p.rows >= kRows&& p.rows != 8 ? run.template operator()<kRows>()
    : p.rows >= 4                 ? run.template operator()<4>()
    : p.rows >= 2                 ? run.template operator()<2>()
                                  : run.template operator()<1>();
  }
}

// Calls core<rows, vectors across>(product) for each block.
template <typename M, typename P, typename Core>
void multiply_in_blocks(P rest, Upcoming& upcoming, const Core& core) {
  upcoming.spread_over(ceil_div(rest.columns, kVectors<M> * kWidth) * ceil_div(rest.depth, kDepth) *
                       ceil_div(rest.rows, kRows));
  while (rest.columns > 0) {
    // Strips of like widths, since a narrow last one would leave most registers idle.
    const int64_t left = rest.columns / kWidth;
    const int64_t columns = ceil_div(left, ceil_div(left, kVectors<M>)) * kWidth;
    for (int64_t k = 0; k < rest.depth; k += kDepth) {
      P strip = rest;
      strip.columns = columns;
      strip.depth = std::min(kDepth, rest.depth - k);
      strip.a += k * rest.a_depth_step;
      strip.b += k * rest.b_pitch;
      strip.accumulate |= k > 0;
      if (k + kDepth < rest.depth) strip.bias = nullptr;
      multiply_strip<kVectors<M>>(strip, upcoming, core);
    }
    rest.skip_columns(columns);
  }
}

}  // namespace fusedet
