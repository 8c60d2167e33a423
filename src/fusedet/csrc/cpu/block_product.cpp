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

bool implicit_gemm::has_amx() { return has_tiles(); }

}  // namespace fusedet
