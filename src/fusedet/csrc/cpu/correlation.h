// One row of a depthwise correlation, which the forward and the input's gradient are made of.
#pragma once

#include <span>

#include "cpu/prefetch.h"
#include "cpu/vec.h"

namespace fusedet::depthwise {

// The outputs that are computed together, to share their loads. Their sums fill half the registers.
constexpr int kStrip = kRegisterBytes == 64 ? 8 : kRegisterBytes == 32 ? 4 : 2;

// A row of the source, and the row of the filter that goes with it.
template <typename M>
struct Line {
  const M* source;
  const M* filter;
};

// Output i reads the columns first_column + i * stride + k * dilation, for k below `taps`.
struct Stencil {
  int64_t first_column;
  int taps, stride, dilation;
  int64_t filter_offset, filter_step;  // where in a line's filter tap 0 lies, and each next one
};

// One row of outputs: the bias plus the stencil over each line.
template <typename M>
struct Correlation {
  std::span<const Line<M>> lines;
  Stencil stencil;
  int64_t channels, source_columns, source_pitch;
  const M* bias;
  M* target;
  int64_t target_pitch, count;
};

// Computes kCount outputs. kTaps 0 is the general kernel, which reads the geometry at run time.
template <int kTaps, int kStride, int kCount, typename M>
FUSEDET_INLINE void correlate_strip(const Correlation<M>& job, int64_t first, Lookahead& ahead) {
  const Stencil& stencil = job.stencil;
  for (int64_t c = 0; c < job.channels; c += kWidth) {
    ahead.step();
    Vec<M> sums[kCount];
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) sums[i] = load(job.bias + c);
    for (const Line<M>& line : job.lines) {
      const M* source =
          line.source + (stencil.first_column + first * stencil.stride) * job.source_pitch + c;
      const M* filter = line.filter + stencil.filter_offset + c;
      if constexpr (kTaps == 0) {
        for (int k = 0; k < stencil.taps; ++k, source += stencil.dilation * job.source_pitch) {
          const Vec<M> weight = load(filter + k * stencil.filter_step);
#pragma GCC unroll 8
          for (int i = 0; i < kCount; ++i)
            sums[i] += load(source + i * stencil.stride * job.source_pitch) * weight;
        }
      } else {
        Vec<M> weights[kTaps];
#pragma GCC unroll 8
        for (int k = 0; k < kTaps; ++k) weights[k] = load(filter + k * stencil.filter_step);
#pragma GCC unroll 32
        for (int j = 0; j < (kCount - 1) * kStride + kTaps; ++j, source += job.source_pitch) {
          const Vec<M> value = load(source);
#pragma GCC unroll 8
          for (int k = 0; k < kTaps; ++k) {
            if (j >= k && (j - k) % kStride == 0 && (j - k) / kStride < kCount)
              sums[(j - k) / kStride] += value * weights[k];
          }
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i)
      store(job.target + (first + i) * job.target_pitch + c, sums[i]);
  }
}

// Computes the outputs from `begin` to `end`, whose taps must all lie inside the row.
template <int kTaps, int kStride, typename M>
void correlate_range(const Correlation<M> job, int64_t begin, int64_t end, Lookahead& ahead) {
  if (end - begin < kStrip) {
    for (int64_t i = begin; i < end; ++i) correlate_strip<kTaps, kStride, 1>(job, i, ahead);
    return;
  }
  // The last strip overlaps the one before it.
  for (int64_t i = begin; i < end; i += kStrip) {
    correlate_strip<kTaps, kStride, kStrip>(job, std::min(i, end - kStrip), ahead);
  }
}

template <typename M>
void correlate_range(const Correlation<M>& job, int64_t begin, int64_t end, Lookahead& ahead) {
  const auto is = [&](int taps, int stride) {
    return job.stencil.taps == taps && job.stencil.stride == stride && job.stencil.dilation == 1;
  };
  if (is(3, 1)) return correlate_range<3, 1>(job, begin, end, ahead);
  if (is(3, 2)) return correlate_range<3, 2>(job, begin, end, ahead);
  if (is(5, 1)) return correlate_range<5, 1>(job, begin, end, ahead);
  if (is(5, 2)) return correlate_range<5, 2>(job, begin, end, ahead);
  if (is(2, 1)) return correlate_range<2, 1>(job, begin, end, ahead);  // stride 2's input gradient
  correlate_range<0, 0>(job, begin, end, ahead);
}

// How many of start, start + step, ... lie below `limit`, but at most `count`.
inline int64_t count_below(int64_t start, int64_t step, int64_t limit, int64_t count) {
  return start >= limit ? 0 : std::min(ceil_div(limit - start, step), count);
}

template <typename M>
void correlate(const Correlation<M>& job, Lookahead& ahead) {
  const auto [first_column, taps, stride, dilation, filter_offset, filter_step] = job.stencil;
  const int64_t last_column = first_column + int64_t(taps - 1) * dilation;
  const int64_t begin = count_below(first_column, stride, 0, job.count);
  const int64_t end =
      std::max(begin, count_below(last_column, stride, job.source_columns, job.count));
  correlate_range(job, begin, end, ahead);
  // The outputs at the borders leave out the taps that fall on the padding.
  for (int64_t i = begin == 0 ? end : 0; i < job.count; i = i + 1 == begin ? end : i + 1) {
    const int64_t column = first_column + i * stride,
                  skipped = count_below(column, dilation, 0, taps);
    Correlation<M> border = job;
    border.stencil.taps = count_below(column, dilation, job.source_columns, taps) - skipped;
    border.stencil.first_column += skipped * dilation;
    border.stencil.filter_offset += skipped * filter_step;
    correlate_range<0, 0>(border, i, i + 1, ahead);
  }
}

}  // namespace fusedet::depthwise
