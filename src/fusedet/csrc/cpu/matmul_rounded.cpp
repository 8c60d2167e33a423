// A word holds two integers: those at depth k and at k + half. So packing needs no shuffle.
#include <array>
#include <bit>

#include "cpu/matmul_blocks.h"
#include "cpu/pairs.h"

namespace fusedet {

#if defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
namespace {

constexpr int kLargest = 4095;
static_assert(2 * kDepth * kLargest * kLargest <= INT32_MAX);

using Ints = Simd<int32_t, Pairs::kLanes>;

// sum + the two products of each lane's pairs
FUSEDET_INLINE Ints add_products(Ints sum, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // GCC 12 spills around the intrinsic.
#elif defined(__AVX512F__)
  sum += (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVXVNNI__)
  sum = (Ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#else
  sum += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  asm("" : "+x"(sum));  // Otherwise GCC holds back the additions, and runs out of registers.
#endif
  return sum;
}

// a and b hold words, and the depth counts those.
struct IntProduct : Product<float> {
  const float *row_scales, *column_scales;

  void skip_rows(int64_t count) {
    Product::skip_rows(count);
    row_scales += count;
  }

  void skip_columns(int64_t count) {
    Product::skip_columns(count);
    column_scales += count;
  }
};

template <int kHeight, int kAcross>
__attribute__((noinline)) void multiply_block(const IntProduct& p, const char* ahead) {
  constexpr int kParts = kAcross * Pairs::kParts;
  Ints sums[kHeight][kParts] = {};
  const float *a = p.a, *b = p.b;
  for (int64_t k = 0; k < p.depth; ++k, a += p.a_depth_step, b += p.b_pitch) {
    __builtin_prefetch(ahead + k * Upcoming::kLine, 0, 2);
    Ints row[kParts];
#pragma GCC unroll 4
    for (int j = 0; j < kParts; ++j) row[j] = (Ints)widen<Pairs::kLanes>(b + j * Pairs::kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kHeight; ++i) {
      const Ints factor = std::bit_cast<int32_t>(a[i * p.a_row_step]) + Ints{};
#pragma GCC unroll 4
      for (int j = 0; j < kParts; ++j) sums[i][j] = add_products(sums[i][j], factor, row[j]);
    }
  }
  const IntProduct own = p;  // which no store can change
#pragma GCC unroll 6
  for (int i = 0; i < kHeight; ++i) {
    const float row_scale = own.row_scales[i];
#pragma GCC unroll 4
    for (int j = 0; j < kParts; ++j) {
      float* target = own.c + i * own.c_pitch + j * Pairs::kLanes;
      const auto scaled = __builtin_convertvector(sums[i][j], Vec<float>::Part) *
                          widen<Pairs::kLanes>(own.column_scales + j * Pairs::kLanes);
      narrow<Pairs::kLanes>(target, own.accumulate
                                        ? widen<Pairs::kLanes>(target) + scaled * row_scale
                                        : scaled * row_scale);
    }
  }
}

// The largest magnitudes so far. As integers, NaN beats all, and so reaches the scale.
struct Largest {
  Vec<int32_t> bits = Vec<int32_t>::all(std::bit_cast<int32_t>(1e-30f));

  FUSEDET_INLINE void add(const Vec<float>& values) {
    bits = Vec<int32_t>::from_parts([&](int i) FUSEDET_LAMBDA {
      const Ints magnitude = (Ints)values.parts[i] & INT32_MAX;
      return magnitude > bits.parts[i] ? magnitude : bits.parts[i];
    });
  }

  FUSEDET_INLINE Vec<float> scales() const {
    return std::bit_cast<Vec<float>>(bits) * Vec<float>::all(1.0f / kLargest);
  }

  FUSEDET_INLINE float scale() const {
    int32_t most = 0;
    for (const int32_t lane : std::bit_cast<std::array<int32_t, kWidth>>(bits))
      most = std::max(most, lane);
    return std::bit_cast<float>(most) * (1.0f / kLargest);
  }
};

FUSEDET_INLINE void store_words(float* target, const Vec<float>& low, const Vec<float>& high,
                                const Vec<float>& factor) {
  // Adding this leaves the nearest integer in the low bits.
  const auto rounder = Vec<float>::all(0x1.8p23f);
  const Pairs words = lows(std::bit_cast<Pairs>(low * factor + rounder),
                           std::bit_cast<Pairs>(high * factor + rounder));
  store(target, std::bit_cast<Vec<float>>(words));
}

// Packs a matrix whose rows are the depth.
void pack_columns(const float* source, int64_t pitch, int64_t depth, int64_t half, int64_t columns,
                  float* words, float* scales) {
  const int64_t words_pitch = odd_pitch(columns);
  for (int64_t c = 0; c < columns; c += kWidth) {
    Largest largest;
    for (int64_t k = 0; k < depth; ++k) largest.add(load(source + k * pitch + c));
    const Vec<float> scale = largest.scales();
    const auto factor =
        Vec<float>::from_parts([&](int i) FUSEDET_LAMBDA { return 1 / scale.parts[i]; });
    store(scales + c, scale);
    for (int64_t k = 0; k < half; ++k) {
      const float* low = source + k * pitch + c;
      store_words(words + k * words_pitch + c, load(low),
                  k + half < depth ? load(low + half * pitch) : Vec<float>{}, factor);
    }
  }
}

// Packs a matrix whose columns are the depth.
void pack_rows(const float* source, int64_t pitch, int64_t depth, int64_t half, int64_t rows,
               float* words, float* scales) {
  for (int64_t row = 0; row < rows; ++row) {
    Largest largest;
    for (int64_t k = 0; k < depth; k += kWidth) largest.add(load(source + row * pitch + k));
    scales[row] = largest.scale();
  }
  for (int64_t row = 0; row < rows; ++row, source += pitch, words += odd_pitch(half)) {
    const auto factor = Vec<float>::all(1 / scales[row]);
    for (int64_t k = 0; k < half; k += kWidth) {
      store_words(words + k, load(source + k),
                  k + half < depth ? load(source + k + half) : Vec<float>{}, factor);
    }
  }
}

}  // namespace

void multiply_rounded(const Product<float>& p, Upcoming& upcoming) {
  const bool by_rows = p.a_depth_step == 1;
  const int64_t half = round_up(ceil_div(p.depth, 2), by_rows ? kWidth : 1);
  float* const a = scratch<float>(0, odd_pitch(p.rows) * odd_pitch(half));
  float* const b = scratch<float>(1, half * odd_pitch(p.columns));
  float *const row_scales = scratch<float>(2, p.rows), *const column_scales =
                                                           scratch<float>(3, p.columns);
  (by_rows ? pack_rows : pack_columns)(p.a, by_rows ? p.a_row_step : p.a_depth_step, p.depth, half,
                                       p.rows, a, row_scales);
  pack_columns(p.b, p.b_pitch, p.depth, half, p.columns, b, column_scales);
  const IntProduct packed = {
      {p.rows, p.columns, half, a, by_rows ? odd_pitch(half) : 1, by_rows ? 1 : odd_pitch(p.rows),
       b, odd_pitch(p.columns), p.c, p.c_pitch, p.accumulate},
      row_scales,
      column_scales};
  multiply_in_blocks<float>(packed, upcoming,
                            []<int kHeight, int kAcross>(const IntProduct& p, const char* ahead) {
                              multiply_block<kHeight, kAcross>(p, ahead);
                            });
}
#else
void multiply_rounded(const Product<float>& product, Upcoming& upcoming) {
  multiply<float>(product, upcoming);
}
#endif

}  // namespace fusedet
