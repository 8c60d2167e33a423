// bfloat16 values in pairs, as the instructions that multiply them take them.
#pragma once

#include <bit>

#include "cpu/vec.h"

namespace fusedet {

// The side of a block of a product, and the depth of one step.
constexpr int kBlock = 2 * kWidth;

// Sixteen words, each with a bfloat16 in its low half and another in its high half.
using Pairs = Vec<uint32_t>;

FUSEDET_INLINE Pairs paired(const Vec<float>& low, const Vec<float>& high) {
#ifdef __AVX512BF16__
  const __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(high.parts[0], low.parts[0]);
  const Pairs::Part lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return {(Pairs::Part)_mm512_permutexvar_epi16((__m512i)(lanes | (lanes + 16) << 16), halves)};
#else
  return Pairs::from_parts([&](int i) FUSEDET_LAMBDA {
    return bfloat16_bits<Pairs::kLanes>(low.parts[i]) | bfloat16_bits<Pairs::kLanes>(high.parts[i])
                                                            << 16;
  });
#endif
}

// Pairs 32 stored values, the first 16 with the others, and keeps the bits of a mask.
FUSEDET_INLINE Pairs paired(const BFloat16* values, const uint32_t (&mask)[kWidth]) {
  const Vec<float> low = load(values), high = load(values + kWidth);
  return Pairs::from_parts([&](int i) FUSEDET_LAMBDA {
    Pairs::Part kept;
    std::memcpy(&kept, mask + i * Pairs::kLanes, sizeof(kept));
    return ((Pairs::Part)low.parts[i] >> 16 | (Pairs::Part)high.parts[i]) & kept;
  });
}

FUSEDET_INLINE void unpair(const Pairs& pairs, Vec<float>& low, Vec<float>& high) {
#pragma GCC unroll 4
  for (int i = 0; i < Pairs::kParts; ++i) {
    low.parts[i] = (Vec<float>::Part)(pairs.parts[i] << 16);
    high.parts[i] = (Vec<float>::Part)(pairs.parts[i] & 0xffff0000);
  }
}

// Pairs the low halves of `a` with those of `b`.
FUSEDET_INLINE Pairs lows(const Pairs& a, const Pairs& b) {
  return Pairs::from_parts([&](int i)
                               FUSEDET_LAMBDA { return (a.parts[i] & 0xffff) | b.parts[i] << 16; });
}

FUSEDET_INLINE Pairs highs(const Pairs& a, const Pairs& b) {
  return Pairs::from_parts(
      [&](int i) FUSEDET_LAMBDA { return a.parts[i] >> 16 | (b.parts[i] & 0xffff0000); });
}

// Transposes the 16 x 16 words read(row) into write(row, words).
template <typename Read, typename Write>
FUSEDET_INLINE void transpose(const Read& read, const Write& write) {
  using Words = decltype(read(0));
  Words rows[kWidth];
#pragma GCC unroll 16
  for (int i = 0; i < kWidth; ++i) rows[i] = read(i);
#ifdef __AVX512F__
  if constexpr (Words::kParts == 1) {
    // Each round swaps one bit of the row's number with that bit of the lane's.
    const Pairs::Part lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#pragma GCC unroll 4
    for (uint32_t bit = 1; bit < kWidth; bit *= 2) {
      const Pairs::Part first = (lanes & bit) != 0 ? lanes - bit + kWidth : lanes;
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        if (i & bit) continue;
        const __m512i a = (__m512i)rows[i].parts[0], b = (__m512i)rows[i + bit].parts[0];
        using Part = typename Words::Part;
        rows[i].parts[0] = (Part)_mm512_permutex2var_epi32(a, (__m512i)first, b);
        rows[i + bit].parts[0] = (Part)_mm512_permutex2var_epi32(a, (__m512i)(first + bit), b);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kWidth; ++i) write(i, rows[i]);
    return;
  }
#endif
  std::remove_cvref_t<decltype(rows[0].parts[0][0])> words[kWidth][kWidth], turned[kWidth][kWidth];
  std::memcpy(words, rows, sizeof(words));
  for (int i = 0; i < kWidth; ++i) {
    for (int j = 0; j < kWidth; ++j) turned[j][i] = words[i][j];
  }
  std::memcpy(rows, turned, sizeof(turned));
  for (int i = 0; i < kWidth; ++i) write(i, rows[i]);
}

}  // namespace fusedet
