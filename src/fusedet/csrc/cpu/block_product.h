// Products of 32 x 32 blocks in bfloat16, on AMX's tiles. Any other CPU stands in for them in
// float32, so that the tests run everywhere.
#pragma once

#include "cpu/pairs.h"

#if defined(__AMX_BF16__) && defined(__AMX_TILE__) && defined(__linux__)
#define FUSEDET_TILES
#endif

namespace fusedet {

// Each row's two halves.
struct Block {
  Vec<float> rows[kBlock][2];
};

// c = a b, or c += a b. Step k multiplies the 32 rows from a + offsets[k] on with the next 32
// vectors of b. Those are, for each of a's 16 pairs, the two halves of a row.
struct BlockProduct {
  const Pairs* a;
  const int64_t* offsets;
  const Pairs* b;
  int64_t steps;
  Block* c;
  bool accumulate = false;
};

void multiply_in_vectors(const BlockProduct& p);

// A thread may multiply blocks while it has one of these.
class BlockMultiplier {
 public:
  BlockMultiplier();
  ~BlockMultiplier();

  // Also calls meanwhile(0) to meanwhile(31), which must not touch the operands. The tiles work
  // on during those.
  template <typename Meanwhile>
  FUSEDET_INLINE void operator()(const BlockProduct& p, const Meanwhile& meanwhile) const {
    int row = 0;
#ifdef FUSEDET_TILES
    if (has_tiles_) row = in_tiles(p, meanwhile);
#endif
    for (; row < kBlock; ++row) meanwhile(row);
    if (!has_tiles_) multiply_in_vectors(p);
  }

  FUSEDET_INLINE void operator()(const BlockProduct& p) const {
    (*this)(p, [](int) {});
  }

 private:
#ifdef FUSEDET_TILES
// While the core's other hyperthread is busy, as a virtual machine's mostly is, tile instructions
// run 1.5 times as fast with others between them. Otherwise that costs nothing.
#define FUSEDET_SPACED(instruction) \
  instruction;                      \
  asm volatile(".rept 12\n nop\n .endr")

  // Tiles 0 to 3 are the quarters of c, 4 and 5 the halves of a, and 6 and 7 those of b.
  template <typename Meanwhile>
  static FUSEDET_INLINE int in_tiles(const BlockProduct p, const Meanwhile& meanwhile) {
    constexpr int kNarrow = sizeof(Pairs), kWide = 2 * kNarrow;
    auto& c = p.c->rows;
    asm volatile("" ::: "memory");  // GCC does not know that loading a tile reads memory.
    if (p.accumulate) {
      FUSEDET_SPACED(_tile_loadd(0, &c[0][0], kWide));
      FUSEDET_SPACED(_tile_loadd(1, &c[0][1], kWide));
      FUSEDET_SPACED(_tile_loadd(2, &c[kWidth][0], kWide));
      FUSEDET_SPACED(_tile_loadd(3, &c[kWidth][1], kWide));
    } else {
      FUSEDET_SPACED(_tile_zero(0));
      FUSEDET_SPACED(_tile_zero(1));
      FUSEDET_SPACED(_tile_zero(2));
      FUSEDET_SPACED(_tile_zero(3));
    }
    const int per_step = p.steps > 0 ? ceil_div(kBlock, p.steps) : 0;
    int row = 0;
    for (int64_t step = 0; step < p.steps; ++step) {
      const Pairs *a = p.a + p.offsets[step], *b = p.b + step * kBlock;
      FUSEDET_SPACED(_tile_loadd(4, a, kNarrow));
      FUSEDET_SPACED(_tile_loadd(6, b, kWide));
      FUSEDET_SPACED(_tile_dpbf16ps(0, 4, 6));
      FUSEDET_SPACED(_tile_loadd(7, b + 1, kWide));
      FUSEDET_SPACED(_tile_dpbf16ps(1, 4, 7));
      FUSEDET_SPACED(_tile_loadd(5, a + kWidth, kNarrow));
      FUSEDET_SPACED(_tile_dpbf16ps(2, 5, 6));
      FUSEDET_SPACED(_tile_dpbf16ps(3, 5, 7));
      for (const int end = std::min(kBlock, row + per_step); row < end; ++row) meanwhile(row);
    }
    FUSEDET_SPACED(_tile_stored(0, &c[0][0], kWide));
    FUSEDET_SPACED(_tile_stored(1, &c[0][1], kWide));
    FUSEDET_SPACED(_tile_stored(2, &c[kWidth][0], kWide));
    FUSEDET_SPACED(_tile_stored(3, &c[kWidth][1], kWide));
    return row;
  }
#undef FUSEDET_SPACED
#endif

  bool has_tiles_;
};

}  // namespace fusedet
