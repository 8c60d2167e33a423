#pragma once

#include "cpu/half.h"

namespace standin {

// CUDA's 16-bit types, with only the conversions that every toolkit and GPU has.
template <typename Stored>
struct Narrow {
  Stored stored;

  Narrow() = default;
  explicit Narrow(float value) { fusedet::narrow<1>(&stored, fusedet::Simd<float, 1>{value}); }
  explicit operator float() const { return fusedet::widen<1>(&stored)[0]; }
};

}  // namespace standin

using __half = standin::Narrow<fusedet::Half>;
