#include "cpu/block_product.h"

#include "kernels/implicit_gemm.h"

#ifdef FUSEDET_TILES
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace fusedet {
namespace {

// The sums take half of the registers.
constexpr int kRows = kRegisterBytes == 64 ? 8 : 4, kHalves = kRegisterBytes == 64 ? 2 : 1;

FUSEDET_INLINE void add_products(Vec<float>& sum, uint32_t a, const Pairs& b) {
  Pairs::Part pair = a + Pairs::Part{};
#ifdef __AVX2__
  asm("" : "+v"(pair));  // Otherwise GCC splits the pair in scalar registers.
#endif
#ifdef __AVX512BF16__
  sum.parts[0] = _mm512_dpbf16_ps(sum.parts[0], (__m512bh)b.parts[0], (__m512bh)pair);
#else
  using Floats = Vec<float>::Part;
#pragma GCC unroll 4
  for (int i = 0; i < Pairs::kParts; ++i) {
    sum.parts[i] += (Floats)(pair << 16) * (Floats)(b.parts[i] << 16);
    sum.parts[i] += (Floats)(pair & 0xffff0000) * (Floats)(b.parts[i] & 0xffff0000);
  }
#endif
}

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

void multiply_in_vectors(const BlockProduct& p) {
  for (int row = 0; row < kBlock; row += kRows) {
    for (int half = 0; half < 2; half += kHalves) {
      Vec<float> sums[kRows * kHalves] = {};
      for (int64_t step = 0; step < p.steps; ++step) {
        const auto* a = reinterpret_cast<const uint32_t*>(p.a + p.offsets[step] + row);
        const Pairs* b = p.b + step * kBlock + half;
#pragma GCC unroll 1
        for (int k = 0; k < kWidth; ++k) {
#pragma GCC unroll 16
          for (int i = 0; i < kRows * kHalves; ++i) {
            add_products(sums[i], a[i / kHalves * kWidth + k], b[2 * k + i % kHalves]);
          }
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kRows * kHalves; ++i) {
        Vec<float>& target = p.c->rows[row + i / kHalves][half + i % kHalves];
        target = p.accumulate ? target + sums[i] : sums[i];
      }
    }
  }
}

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
