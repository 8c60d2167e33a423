// All three kernels go row by row over staged rows. The input gradient is a forward correlation
// too, once for each remainder of a column by the stride, with the taps that reach such columns.
#include "kernels/depthwise.h"

#include <numeric>

#include "cpu/parallel.h"
#include "cpu/staged_rows.h"

namespace fusedet::depthwise {
namespace {

// The outputs that are computed together, to share their loads. Their sums fill half the registers.
constexpr int kStrip = kRegisterBytes == 64 ? 8 : kRegisterBytes == 32 ? 4 : 2;

constexpr int kProductStrip = 4;  // of the filter gradient

// A row of the source, and the row of the filter that goes with it.
template <typename M>
struct Line {
  const M* source;
  const M* filter;
};

// target[i] = bias + sum over lines and k of source[i * stride + k * dilation] * filter[k]
template <typename M>
struct Correlation {
  const Line<M>* lines;
  int line_count, taps, stride, dilation;
  int64_t channels, source_pitch, filter_pitch;
  const M* bias;
  M* target;
  int64_t target_pitch, count;
};

// Computes kCount outputs. kTaps 0 is the general kernel, which reads the geometry at run time.
template <int kTaps, int kStride, int kCount, typename M>
FUSEDET_INLINE void correlate_strip(const Correlation<M>& job, int64_t first, Lookahead& ahead) {
  for (int64_t c = 0; c < job.channels; c += kWidth) {
    ahead.step();
    Vec<M> sums[kCount];
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) sums[i] = load(job.bias + c);
    for (int line = 0; line < job.line_count; ++line) {
      const M* source = job.lines[line].source + first * job.stride * job.source_pitch + c;
      const M* filter = job.lines[line].filter + c;
      if constexpr (kTaps == 0) {
        for (int k = 0; k < job.taps; ++k, source += job.dilation * job.source_pitch) {
          const Vec<M> weight = load(filter + k * job.filter_pitch);
#pragma GCC unroll 8
          for (int i = 0; i < kCount; ++i)
            sums[i] += load(source + i * job.stride * job.source_pitch) * weight;
        }
      } else {
        Vec<M> weights[kTaps];
#pragma GCC unroll 8
        for (int k = 0; k < kTaps; ++k) weights[k] = load(filter + k * job.filter_pitch);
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

template <int kTaps, int kStride, typename M>
void correlate_as(const Correlation<M> job, Lookahead& ahead) {
  if (job.count < kStrip) {
    for (int64_t i = 0; i < job.count; ++i) correlate_strip<kTaps, kStride, 1>(job, i, ahead);
    return;
  }
  // The last strip overlaps the one before it.
  for (int64_t i = 0; i < job.count; i += kStrip) {
    correlate_strip<kTaps, kStride, kStrip>(job, std::min(i, job.count - kStrip), ahead);
  }
}

template <typename M>
void correlate(const Correlation<M>& job, Lookahead& ahead) {
  const auto is = [&](int taps, int stride) {
    return job.taps == taps && job.stride == stride && job.dilation == 1;
  };
  if (is(3, 1)) return correlate_as<3, 1>(job, ahead);
  if (is(3, 2)) return correlate_as<3, 2>(job, ahead);
  if (is(5, 1)) return correlate_as<5, 1>(job, ahead);
  if (is(5, 2)) return correlate_as<5, 2>(job, ahead);
  if (is(2, 1)) return correlate_as<2, 1>(job, ahead);  // in the input gradient at stride 2
  correlate_as<0, 0>(job, ahead);
}

// The filter as [taps][pitch] and one more row for the bias.
template <typename T>
AlignedBuffer<Math<T>> staged_filter(const Geometry& shape, const void* filter, const void* bias) {
  const int64_t pitch = pixel_pitch(shape.outputs());
  AlignedBuffer<Math<T>> staged((shape.taps() + 1) * pitch);
  for (int64_t o = 0; o < shape.outputs(); ++o) {
    for (int tap = 0; tap < shape.taps(); ++tap) {
      staged.data()[tap * pitch + o] =
          load_one(static_cast<const T*>(filter) + o * shape.taps() + tap);
    }
    if (bias) staged.data()[shape.taps() * pitch + o] = load_one(static_cast<const T*>(bias) + o);
  }
  return staged;
}

int64_t reach(const Axis& axis) { return int64_t(axis.taps - 1) * axis.dilation + 1; }

template <typename T>
StagedRows<T> staged_input(const Geometry& shape, const void* x) {
  const int padding = shape.columns.padding;
  const RowLayout layout{shape.columns.in, shape.channels, shape.multiplier, padding, padding};
  return {x, layout, std::min(reach(shape.rows), shape.rows.in)};
}

// The row of x that tap k of an output row reads, or -1 in the padding. Rows count through the
// batch.
int64_t input_row(const Axis& rows, int64_t output_row, int k) {
  const int64_t row =
      output_row % rows.out * rows.stride - rows.padding + int64_t(k) * rows.dilation;
  return row < 0 || row >= rows.in ? -1 : output_row / rows.out * rows.in + row;
}

// How often a row's innermost loop runs, if it takes `strip` pixels at a time.
int64_t strip_count(int64_t columns, int64_t channels, int strip) {
  return columns / strip * ceil_div(channels, kWidth);
}

int64_t row_grain(const Geometry& shape) {
  return ceil_div(kGrainElements, shape.columns.out * shape.outputs());
}

template <typename T>
void forward_as(const ForwardParams& p) {
  using M = Math<T>;
  const auto& [batch, channels, multiplier, rows, columns] = p.shape;
  const int64_t outputs = p.shape.outputs(), pitch = pixel_pitch(outputs);
  const auto filter = staged_filter<T>(p.shape, p.filter, p.bias);
  const M* bias = filter.data() + p.shape.taps() * pitch;
  parallel_for(batch * rows.out, row_grain(p.shape), [&](int64_t begin, int64_t end) {
    StagedRows<T> x = staged_input<T>(p.shape, p.x);
    ResultRows<T> y(p.y, columns.out, outputs, 1);
    std::vector<Line<M>> lines;
    for (int64_t row = begin; row < end; ++row) {
      lines.clear();
      for (int k = 0; k < rows.taps; ++k) {
        if (const int64_t source = input_row(rows, row, k); source >= 0) {
          lines.push_back(
              {x.row(source) - columns.padding * pitch, filter.data() + k * columns.taps * pitch});
        }
      }
      const int64_t steps = strip_count(columns.out, outputs, kStrip);
      Lookahead ahead{x.next_rows(rows.stride, steps), y.row_after(row, steps)};
      correlate<M>({lines.data(), int(lines.size()), columns.taps, columns.stride, columns.dilation,
                    outputs, pitch, pitch, bias, y.start(row), y.pitch(), columns.out},
                   ahead);
      y.finish(row);
    }
  });
}

// The taps that reach input `position`, and every `stride`th input after it: last_tap, then every
// tap_step-th before it. The first of them reads first_output, and each next one `dilation`
// further.
struct Phase {
  int taps = 0, last_tap = 0, tap_step, dilation;
  int64_t first_output = 0;

  Phase(const Axis& axis, int64_t position)
      : tap_step(axis.stride / std::gcd(axis.stride, axis.dilation)),
        dilation(axis.dilation / std::gcd(axis.stride, axis.dilation)) {
    for (int k = 0; k < axis.taps; ++k) {
      const int64_t scaled_output = position + axis.padding - int64_t(k) * axis.dilation;
      if (scaled_output % axis.stride != 0) continue;
      ++taps;
      last_tap = k;
      first_output = scaled_output / axis.stride;
    }
  }
};

template <typename T>
void grad_input_as(const GradInputParams& p) {
  using M = Math<T>;
  const auto& [batch, channels, multiplier, rows, columns] = p.shape;
  const int64_t outputs = p.shape.outputs(), pitch = pixel_pitch(outputs);
  const auto filter = staged_filter<T>(p.shape, p.filter, nullptr);
  const M* zeros = filter.data() + p.shape.taps() * pitch;
  parallel_for(batch * rows.in, row_grain(p.shape), [&](int64_t begin, int64_t end) {
    const RowLayout layout{columns.out, outputs, 1, reach(columns), reach(columns)};
    StagedRows<T> dy(p.dy, layout, std::min(reach(rows), rows.out));
    ResultRows<T> dx(p.dx, columns.in, channels, multiplier);
    std::vector<Line<M>> lines;
    for (int64_t row = begin; row < end; ++row) {
      const Phase down(rows, row % rows.in);
      const int64_t steps = strip_count(columns.in, outputs, kStrip);
      Lookahead ahead{{}, dx.row_after(row, steps)};
      for (int64_t column = 0; column < std::min<int64_t>(columns.stride, columns.in); ++column) {
        const Phase across(columns, column);
        lines.clear();
        for (int k = 0; k < down.taps; ++k) {
          const int64_t source = down.first_output + int64_t(k) * down.dilation;
          if (source < 0 || source >= rows.out) continue;
          const int tap = (down.last_tap - k * down.tap_step) * columns.taps + across.last_tap;
          lines.push_back({dy.row(row / rows.in * rows.out + source) + across.first_output * pitch,
                           filter.data() + tap * pitch});
        }
        if (column == 0) ahead.first = dy.next_rows(1, steps);
        correlate<M>({lines.data(), int(lines.size()), across.taps, 1, across.dilation, outputs,
                      pitch, -across.tap_step * pitch, zeros, dx.start(row) + column * dx.pitch(),
                      columns.stride * dx.pitch(), ceil_div(columns.in - column, columns.stride)},
                     ahead);
      }
      dx.finish(row);
    }
  });
}

// sums[ky][kx] += the sum over i of dy[i] * x[ky][i * stride + kx], for kSize x kSize taps.
template <int kSize, int kStride, typename M>
void add_row_products(const M* dy, const M* const* x, int64_t count, int64_t channels,
                      int64_t pitch, M* sums, Lookahead& ahead) {
  // Without 32 registers, the sums of one filter row at a time.
  constexpr int kRows = kRegisterBytes == 64 && sizeof(M) == 4 ? kSize : 1;
  for (int64_t c = 0; c < channels; c += kWidth) {
    for (int top = 0; top < kSize; top += kRows) {
      Vec<M> products[kRows][kSize] = {};
      const auto add = [&](int64_t first, auto strip) FUSEDET_LAMBDA {
        constexpr int n = decltype(strip)::value;
        ahead.step();
        Vec<M> grads[n];
#pragma GCC unroll 4
        for (int i = 0; i < n; ++i) grads[i] = load(dy + (first + i) * pitch + c);
#pragma GCC unroll 5
        for (int ky = 0; ky < kRows; ++ky) {
          const M* source = x[top + ky] + first * kStride * pitch + c;
#pragma GCC unroll 16
          for (int j = 0; j < (n - 1) * kStride + kSize; ++j, source += pitch) {
            const Vec<M> value = load(source);
#pragma GCC unroll 4
            for (int i = 0; i < n; ++i) {
              if (const int kx = j - i * kStride; kx >= 0 && kx < kSize)
                products[ky][kx] += grads[i] * value;
            }
          }
        }
      };
      int64_t i = 0;
      for (; i + kProductStrip <= count; i += kProductStrip) add(i, Constant<kProductStrip>{});
      for (; i < count; ++i) add(i, Constant<1>{});
#pragma GCC unroll 25
      for (int tap = 0; tap < kRows * kSize; ++tap) {
        M* sum = sums + (top * kSize + tap) * pitch + c;
        store(sum, load(sum) + products[tap / kSize][tap % kSize]);
      }
    }
  }
}

// The same for any geometry.
template <typename M>
void add_row_products(const Geometry& shape, const M* dy, const M* const* x, int64_t pitch,
                      M* sums) {
  const Axis& columns = shape.columns;
  for (int64_t c = 0; c < shape.outputs(); c += kWidth) {
    for (int tap = 0; tap < shape.taps(); ++tap) {
      const M* source = x[tap / columns.taps] + tap % columns.taps * columns.dilation * pitch + c;
      Vec<M> products = {};
      for (int64_t i = 0; i < columns.out; ++i)
        products += load(dy + i * pitch + c) * load(source + i * columns.stride * pitch);
      store(sums + tap * pitch + c, load(sums + tap * pitch + c) + products);
    }
  }
}

// The rows are split by the shape alone, so any number of threads gives the same bits.
int64_t chunk_rows(const Geometry& shape) {
  return std::max(row_grain(shape), ceil_div(shape.batch * shape.rows.out, 128));
}

int64_t chunk_count(const Geometry& shape) {
  return ceil_div(shape.batch * shape.rows.out, chunk_rows(shape));
}

template <typename T>
void grad_filter_as(const GradFilterParams& p) {
  using M = Math<T>;
  const auto& [batch, channels, multiplier, rows, columns] = p.shape;
  const int64_t outputs = p.shape.outputs(), pitch = pixel_pitch(outputs);
  const int64_t table = p.shape.taps() * pitch, chunks = chunk_count(p.shape),
                per_chunk = chunk_rows(p.shape);
  M* partials = static_cast<M*>(p.workspace);
  parallel_for(chunks, 1, [&](int64_t begin, int64_t end) {
    StagedRows<T> x = staged_input<T>(p.shape, p.x), dy(p.dy, {columns.out, outputs, 1, 0, 0}, 1);
    std::vector<const M*> lines(rows.taps);
    std::fill(partials + begin * table, partials + end * table, M(0));
    for (int64_t row = begin * per_chunk; row < std::min(end * per_chunk, batch * rows.out);
         ++row) {
      for (int k = 0; k < rows.taps; ++k) {
        const int64_t source = input_row(rows, row, k);
        lines[k] = (source < 0 ? x.zero_row() : x.row(source)) - columns.padding * pitch;
      }
      const M* grads = dy.row(row);
      M* sums = partials + row / per_chunk * table;
      const int64_t steps = strip_count(columns.out, outputs, kProductStrip);
      Lookahead ahead{x.next_rows(rows.stride, steps), dy.next_rows(1, steps)};
      const bool tuned = dispatch_tuned(p.shape, [&](auto size, auto stride) {
        add_row_products<size(), stride()>(grads, lines.data(), columns.out, outputs, pitch, sums,
                                           ahead);
      });
      if (!tuned) add_row_products(p.shape, grads, lines.data(), pitch, sums);
    }
  });
  std::vector<double> totals(table);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    for (int64_t i = 0; i < table; ++i) totals[i] += partials[chunk * table + i];
  }
  T* dfilter = static_cast<T*>(p.dfilter);
  for (int64_t o = 0; o < outputs; ++o) {
    for (int tap = 0; tap < p.shape.taps(); ++tap) store_one(dfilter++, M(totals[tap * pitch + o]));
  }
}

}  // namespace

int64_t workspace_size(const Geometry& shape) {
  return chunk_count(shape) * shape.taps() * pixel_pitch(shape.outputs());
}

void forward(Context context, const ForwardParams& p) {
  dispatch(context, [&](auto element) { forward_as<decltype(element)>(p); });
}

void grad_input(Context context, const GradInputParams& p) {
  dispatch(context, [&](auto element) { grad_input_as<decltype(element)>(p); });
}

void grad_filter(Context context, const GradFilterParams& p) {
  dispatch(context, [&](auto element) { grad_filter_as<decltype(element)>(p); });
}

}  // namespace fusedet::depthwise
