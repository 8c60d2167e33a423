// A word holds two integers: those at depth k and at k + half. So packing needs no shuffle.
#include "cpu/matmul_blocks.h"
#include "cpu/pairs.h"

namespace fusedet {

#if defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
namespace {

constexpr int kLargest = 4095;
static_assert(2 * kDepth == kRoundedDepth && kRoundedDepth * kLargest * kLargest <= INT32_MAX);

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
__attribute__((noinline)) void multiply_block(const IntProduct& p) {
  constexpr int kParts = kAcross * Pairs::kParts;
  Ints sums[kHeight][kParts] = {};
  const float *a = p.a, *b = p.b;
  for (int64_t k = 0; k < p.depth; ++k, a += p.a_depth_step, b += p.b_pitch) {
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
      const auto before = own.accumulate ? widen<Pairs::kLanes>(target) : Vec<float>::Part{};
      narrow<Pairs::kLanes>(target, multiply_add(scaled, row_scale - Vec<float>::Part{}, before));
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
};

FUSEDET_INLINE void store_words(float* target, const Vec<float>& low, const Vec<float>& high,
                                const Vec<float>& factor) {
  // Adding this leaves the nearest integer in the low bits.
  const auto rounder = Vec<float>::all(0x1.8p23f);
  const Pairs words = lows(std::bit_cast<Pairs>(low * factor + rounder),
                           std::bit_cast<Pairs>(high * factor + rounder));
  store(target, std::bit_cast<Vec<float>>(words));
}

}  // namespace

void round_columns(const Rounding m, int64_t half) {
  for (int64_t c = 0; c < m.count; c += kWidth) {
    Largest early, late;
    const auto read = [&](int64_t k) FUSEDET_LAMBDA {
      return k < m.depth ? load(m.values + k * m.pitch + c) : Vec<float>{};
    };
    for (int64_t k = 0; k < half; ++k) early.add(read(k)), late.add(read(k + half));
    early.add(std::bit_cast<Vec<float>>(late.bits));
    const Vec<float> scale = early.scales();
    const auto factor =
        Vec<float>::from_parts([&](int i) FUSEDET_LAMBDA { return 1 / scale.parts[i]; });
    store(m.scales + c, scale);
    for (int64_t k = 0; k < half; ++k)
      store_words(m.words + k * m.words_pitch + c, read(k), read(k + half), factor);
  }
}

void round_rows(const Rounding m, int64_t half) {
  for (int64_t first = 0; first < m.count; first += kWidth) {
    const int rows = std::min<int64_t>(kWidth, m.count - first);
    const float* const values = m.values + first * m.pitch;
    Largest of_row[kWidth], largest;
    for (int row = 0; row < rows; ++row) {
      Largest own;
      for (int64_t k = 0; k < m.depth; k += kWidth) own.add(load(values + row * m.pitch + k));
      of_row[row] = own;
    }
    transpose([&](int row) FUSEDET_LAMBDA { return std::bit_cast<Vec<float>>(of_row[row].bits); },
              [&](int, const Vec<float>& lanes) FUSEDET_LAMBDA { largest.add(lanes); });
    const Vec<float> scale = largest.scales();
    float factors[kWidth];
    store(factors,
          Vec<float>::from_parts([&](int i) FUSEDET_LAMBDA { return 1 / scale.parts[i]; }));
    store(m.scales + first, scale, rows);
    for (int row = 0; row < rows; ++row) {
      const float* const source = values + row * m.pitch;
      for (int64_t k = 0; k < half; k += kWidth) {
        store_words(m.words + (first + row) * m.words_pitch + k, load(source + k),
                    k + half < m.depth ? load(source + k + half) : Vec<float>{},
                    Vec<float>::all(factors[row]));
      }
    }
  }
}

void multiply_rounded(const Product<float>& words, const float* row_scales,
                      const float* column_scales, Upcoming upcoming) {
  multiply_in_blocks<float>(
      IntProduct{words, row_scales, column_scales}, upcoming,
      []<int kHeight, int kAcross>(const IntProduct& p) { multiply_block<kHeight, kAcross>(p); });
}
#endif

}  // namespace fusedet
