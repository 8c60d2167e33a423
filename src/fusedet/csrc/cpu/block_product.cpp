#include "cpu/block_product.h"

#include "cpu/matmul.h"
#include "kernels/implicit_gemm.h"

#ifdef FUSEDET_TILES
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace fusedet {
namespace {

bool has_tiles() {
#ifdef FUSEDET_TILES
  // Linux saves the tiles only for a process that has asked for them.
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
#else
  return false;
#endif
}

}  // namespace

#ifdef __AVX512BF16__
void multiply_in_vectors(const BlockProduct& p) {
  constexpr int kRows = 8;  // Their sums take half of the registers.
  for (int row = 0; row < kBlock; row += kRows) {
    __m512 sums[2 * kRows] = {};
    for (int64_t step = 0; step < p.steps; ++step) {
      const auto* a = reinterpret_cast<const uint32_t*>(p.a + p.offsets[step] + row);
      const Pairs* b = p.b + step * kBlock;
#pragma GCC unroll 1
      for (int k = 0; k < kWidth; ++k) {
#pragma GCC unroll 16
        for (int i = 0; i < 2 * kRows; ++i) {
          sums[i] = _mm512_dpbf16_ps(sums[i], (__m512bh)b[2 * k + i % 2].parts[0],
                                     (__m512bh)_mm512_set1_epi32(a[i / 2 * kWidth + k]));
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * kRows; ++i) {
      Vec<float>::Part& target = p.c->rows[row + i / 2][i % 2].parts[0];
      target = p.accumulate ? target + sums[i] : sums[i];
    }
  }
}
#else
// Widens the operands of two steps at a time, for the float32 product.
void multiply_in_vectors(const BlockProduct& p) {
  constexpr int kSteps = 2;
  Vec<float> a[kBlock][2 * kSteps], b[kSteps][2][kBlock];
  if (p.steps == 0 && !p.accumulate) *p.c = {};
  for (int64_t first = 0; first < p.steps; first += kSteps) {
    const int64_t steps = std::min<int64_t>(kSteps, p.steps - first);
    for (int64_t step = 0; step < steps; ++step) {
      for (int i = 0; i < kBlock; ++i) {
        unpair(p.a[p.offsets[first + step] + i], a[i][2 * step], a[i][2 * step + 1]);
        unpair(p.b[(first + step) * kBlock + i], b[step][0][i], b[step][1][i]);
      }
    }
    multiply<float>({kBlock, kBlock, steps * kBlock, reinterpret_cast<float*>(a), kSteps * kBlock,
                     1, reinterpret_cast<float*>(b), kBlock, reinterpret_cast<float*>(p.c), kBlock,
                     p.accumulate || first > 0});
  }
}
#endif

BlockMultiplier::BlockMultiplier() : has_tiles_(has_tiles()) {
#ifdef FUSEDET_TILES
  alignas(64) static const struct {
    uint8_t palette[16] = {1};
    uint16_t bytes_across[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } configuration;
  // GCC 12's intrinsic tells the compiler of the first 8 bytes only.
  if (has_tiles_) asm volatile("ldtilecfg %0" ::"m"(configuration));
#endif
}

BlockMultiplier::~BlockMultiplier() {
#ifdef FUSEDET_TILES
  if (has_tiles_) _tile_release();
#endif
}

implicit_gemm::Core implicit_gemm::core() {
  if (has_tiles()) return Core::kTiles;
#ifdef __AVX512BF16__
  return Core::kDotProducts;
#else
  return Core::kPortable;
#endif
}

}  // namespace fusedet
