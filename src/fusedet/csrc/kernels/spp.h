// The kernels of spatial pyramid pooling, which cpu/ and cuda/ each implement.
//
// x is dense [batch, rows, columns, channels]. y is [batch, channels * bins]: level after level,
// each as (channel, row, column). For max pooling, argmax is [batch, bins, channels] and holds each
// window's first maximum as row * columns + column, or -1 for an empty window.
#pragma once

#include "kernels/common.h"

namespace fusedet::spp {

// The bins of all levels before `level`.
FUSEDET_INLINE int64_t bins_before(int level) { return ((int64_t(1) << 2 * level) - 1) / 3; }

// How one level cuts one side into windows.
struct Windows {
  int side, size, padding;

  FUSEDET_INLINE Windows(int side, int level)
      : side(side), size(((side - 1) >> level) + 1), padding(((size << level) - side + 1) / 2) {}

  // Window i is [begin(i), begin(i + 1)).
  FUSEDET_INLINE int begin(int i) const {
    const int position = i * size - padding;
    return position < 0 ? 0 : position > side ? side : position;
  }

  FUSEDET_INLINE int length(int i) const { return begin(i + 1) - begin(i); }
  FUSEDET_INLINE int containing(int position) const { return (position + padding) / size; }
};

struct Pyramid {
  int64_t batch, channels;
  int rows, columns, levels;

  FUSEDET_INLINE int64_t bins() const { return bins_before(levels); }

  // `cell` counts a level's windows row by row.
  FUSEDET_INLINE int64_t y_index(int64_t image, int level, int cell, int64_t c) const {
    return (image * bins() + bins_before(level)) * channels + (c << 2 * level) + cell;
  }

  FUSEDET_INLINE int64_t argmax_index(int64_t image, int level, int cell, int64_t c) const {
    return (image * bins() + bins_before(level) + cell) * channels + c;
  }
};

struct ForwardParams {
  Pyramid shape;
  const void* x;
  void* y;
  int32_t* argmax;  // null: average pooling
};

struct BackwardParams {
  Pyramid shape;
  const void* dy;
  const int32_t* argmax;  // null: average pooling
  void* dx;
};

void forward(Context context, const ForwardParams& p);
void backward(Context context, const BackwardParams& p);

// Whether a value takes over from the maximum of the pixels before it. NaN does, as in PyTorch.
template <typename M>
FUSEDET_INLINE bool exceeds(M value, M best) {
  return (value > best) | (value != value);
}

}  // namespace fusedet::spp
