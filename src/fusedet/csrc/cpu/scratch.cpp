#include <cstdlib>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/vec.h"

namespace fusedet {

void* scratch_bytes(int slot, size_t bytes) {
  // Huge pages spare the address translations, and spread a buffer evenly over the L2 cache's sets.
  constexpr size_t kHugePage = 2 << 20, kLarge = kHugePage / 8;
  struct Slot {
    std::unique_ptr<void, decltype(&std::free)> memory{nullptr, &std::free};
    size_t bytes = 0;
  };
  thread_local Slot slots[8];
  Slot& own = slots[slot];
  if (own.bytes >= bytes) return own.memory.get();
  const size_t unit = bytes < kLarge ? sizeof(Vec<double>) : kHugePage,
               size = round_up(bytes, unit);
  own = {};
  own.memory.reset(std::aligned_alloc(unit, size));
  if (!own.memory) throw std::bad_alloc();
#ifdef __linux__
  if (unit == kHugePage) madvise(own.memory.get(), size, MADV_HUGEPAGE);  // It may be refused.
#endif
  std::memset(own.memory.get(), 0, size);
  own.bytes = size;
  return own.memory.get();
}

}  // namespace fusedet
