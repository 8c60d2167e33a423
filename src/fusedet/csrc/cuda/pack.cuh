// Eight neighbouring channels: what one thread reads and writes at a time.
#pragma once

#include <initializer_list>

#include "cuda/launch.cuh"

namespace fusedet {

constexpr int kPackSize = 8;

// Whether every pack of these channels-last tensors is whole and allows 16-byte accesses.
inline bool packs_aligned(int64_t channels, std::initializer_list<const void*> tensors) {
  uintptr_t addresses = 0;
  for (const void* tensor : tensors) addresses |= reinterpret_cast<uintptr_t>(tensor);
  return channels % kPackSize == 0 && addresses % 16 == 0;
}

template <typename T>
struct alignas(16) Pack {
  T values[kPackSize];

  __device__ __forceinline__ Math<T> operator[](int i) const { return Math<T>(values[i]); }
  __device__ __forceinline__ void set(int i, Math<T> value) { values[i] = T(value); }
};

template <typename T>
__device__ __forceinline__ Pack<T> pack_of(const Math<T> (&values)[kPackSize]) {
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) pack.set(i, values[i]);
  return pack;
}

// How many of the channels from c on are in the pack: none beyond the last.
__device__ __forceinline__ int pack_count(int64_t channels, int64_t c) {
  return c >= channels ? 0 : c + kPackSize <= channels ? kPackSize : int(channels - c);
}

template <typename T>
__device__ __forceinline__ Math<T> element(const void* tensor, int64_t index) {
  return Math<T>(static_cast<const T*>(tensor)[index]);
}

// Without kAligned only `count` values are touched, one by one; the rest read as 0.
template <typename T, bool kAligned>
__device__ __forceinline__ Pack<T> load_pack(const void* tensor, int64_t offset, int count) {
  const T* source = static_cast<const T*>(tensor) + offset;
  Pack<T> pack;
  if constexpr (kAligned) {
#pragma unroll
    for (int i = 0; i < int(sizeof(pack) / sizeof(uint4)); ++i) {
      const uint4 piece = reinterpret_cast<const uint4*>(source)[i];
      memcpy(reinterpret_cast<char*>(&pack) + i * sizeof(uint4), &piece, sizeof(uint4));
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) pack.values[i] = i < count ? source[i] : T(0.0f);
  }
  return pack;
}

template <typename T, bool kAligned>
__device__ __forceinline__ void store_pack(void* tensor, int64_t offset, int count,
                                           const Pack<T>& pack) {
  T* target = static_cast<T*>(tensor) + offset;
  if constexpr (kAligned) {
#pragma unroll
    for (int i = 0; i < int(sizeof(pack) / sizeof(uint4)); ++i) {
      uint4 piece;
      memcpy(&piece, reinterpret_cast<const char*>(&pack) + i * sizeof(uint4), sizeof(uint4));
      reinterpret_cast<uint4*>(target)[i] = piece;
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      if (i < count) target[i] = pack.values[i];
    }
  }
}

}  // namespace fusedet
