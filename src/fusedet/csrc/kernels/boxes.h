// What the detection kernels share: boxes, their overlap, and keys that rank anchors.
#pragma once

#include <cstring>

#include "kernels/common.h"

namespace fusedet {

constexpr int64_t kPaddingLabel = -1;
constexpr int kOffsets = 4;
// As in detection/boxes.py.
constexpr double kCentreVariance = 0.1, kSizeVariance = 0.2, kTiny = 1e-6;
constexpr double kMaxLogGrowth = 6.907755278982137;  // log(1000)

template <typename M>
struct Corners {
  M x0, y0, x1, y1;

  template <typename Other>
  FUSEDET_INLINE Corners<Other> as() const {
    return {x0, y0, x1, y1};
  }
};

using Box = Corners<float>;

// A batch's padded objects, and the anchors.
struct Problem {
  int64_t batch;
  int objects, anchor_count;
  const Box* boxes;       // [batch, objects]
  const int64_t* labels;  // [batch, objects]
  const float* anchors;   // [anchor_count, 4]: centre and size

  FUSEDET_INLINE const float* anchor(int index) const { return anchors + 4 * int64_t(index); }
};

template <typename M = float>
FUSEDET_INLINE Corners<M> corners_of(const float* anchor) {
  const M half_width = M(anchor[2]) / 2, half_height = M(anchor[3]) / 2;
  return {anchor[0] - half_width, anchor[1] - half_height, anchor[0] + half_width,
          anchor[1] + half_height};
}

// Both give b if either is NaN.
template <typename M>
FUSEDET_INLINE M larger(M a, M b) {
  return a > b ? a : b;
}

template <typename M>
FUSEDET_INLINE M smaller(M a, M b) {
  return a < b ? a : b;
}

template <typename M>
FUSEDET_INLINE M area(const Corners<M>& box) {
  return rounded_product(box.x1 - box.x0, box.y1 - box.y0);
}

template <typename M>
FUSEDET_INLINE M intersection(const Corners<M>& a, const Corners<M>& b) {
  return rounded_product(larger(smaller(a.x1, b.x1) - larger(a.x0, b.x0), M(0)),
                         larger(smaller(a.y1, b.y1) - larger(a.y0, b.y0), M(0)));
}

template <typename M>
FUSEDET_INLINE M iou(const Corners<M>& a, const Corners<M>& b) {
  const M shared = intersection(a, b);
  return shared / larger(area(a) + area(b) - shared, M(kTiny));
}

// The type that CUDA's atomics and shuffles take.
using Key = unsigned long long;

// Orders as a stable descending sort does: by value with NaN on top, and then by the lower index.
// No key is 0.
FUSEDET_INLINE Key rank_key(float value, int index) {
  uint32_t bits;
  value += 0.0f;  // -0 becomes 0
  memcpy(&bits, &value, sizeof(bits));
  bits = value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  return Key(bits) << 32 | ~uint32_t(index);
}

FUSEDET_INLINE int index_of(Key key) { return int(~uint32_t(key)); }

}  // namespace fusedet
