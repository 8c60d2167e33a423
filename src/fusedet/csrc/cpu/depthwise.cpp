// All three kernels go row by row over staged rows. The input gradient is a forward correlation
// too, once for each remainder of a column by the stride, with the taps that reach such columns.
#include "kernels/depthwise.h"

#include <numeric>

#include "cpu/correlation.h"
#include "cpu/parallel.h"
#include "cpu/staged_rows.h"

namespace fusedet::depthwise {
namespace {

constexpr int kProductStrip = 4;  // of the filter gradient

// The filter as [taps][pitch] and one more row for the bias.
template <typename T>
AlignedBuffer<Math<T>> staged_filter(const Geometry& shape, const void* filter, const void* bias) {
  const int64_t pitch = odd_pitch(shape.outputs());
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
StagedRows<T> staged_input(const Geometry& shape, const void* x, int padding) {
  const RowLayout layout{shape.columns.in, shape.channels, shape.multiplier, padding};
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
  const int64_t outputs = p.shape.outputs(), pitch = odd_pitch(outputs);
  const auto filter = staged_filter<T>(p.shape, p.filter, p.bias);
  const M* bias = filter.data() + p.shape.taps() * pitch;
  parallel_for(batch * rows.out, row_grain(p.shape), [&](int64_t begin, int64_t end) {
    StagedRows<T> x = staged_input<T>(p.shape, p.x, 0);
    ResultRows<T> y(p.y, {columns.out, outputs});
    std::vector<Line<M>> lines;
    for (int64_t row = begin; row < end; ++row) {
      lines.clear();
      for (int k = 0; k < rows.taps; ++k) {
        if (const int64_t source = input_row(rows, row, k); source >= 0) {
          lines.push_back({x.row(source), filter.data() + k * columns.taps * pitch});
        }
      }
      const int64_t steps = strip_count(columns.out, outputs, kStrip);
      Lookahead ahead{x.next_rows(rows.stride, steps), y.row_after(row, steps)};
      const Stencil stencil{
          -columns.padding, columns.taps, columns.stride, columns.dilation, 0, pitch};
      correlate<M>({lines, stencil, outputs, columns.in, x.pitch(), bias, y.start(row), y.pitch(),
                    columns.out},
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
  const int64_t outputs = p.shape.outputs(), pitch = odd_pitch(outputs);
  const auto filter = staged_filter<T>(p.shape, p.filter, nullptr);
  const M* zeros = filter.data() + p.shape.taps() * pitch;
  parallel_for(batch * rows.in, row_grain(p.shape), [&](int64_t begin, int64_t end) {
    StagedRows<T> dy(p.dy, {columns.out, outputs}, std::min(reach(rows), rows.out));
    ResultRows<T> dx(p.dx, {columns.in, channels, multiplier});
    std::vector<Line<M>> lines;
    for (int64_t row = begin; row < end; ++row) {
      const Phase down(rows, row % rows.in);
      const int64_t steps = strip_count(columns.in, outputs, kStrip);
      lines.clear();
      for (int k = 0; k < down.taps; ++k) {
        const int64_t source = down.first_output + int64_t(k) * down.dilation;
        if (source < 0 || source >= rows.out) continue;
        const int filter_row = down.last_tap - k * down.tap_step;
        lines.push_back({dy.row(row / rows.in * rows.out + source),
                         filter.data() + filter_row * columns.taps * pitch});
      }
      Lookahead ahead{dy.next_rows(1, steps), dx.row_after(row, steps)};
      for (int64_t column = 0; column < std::min<int64_t>(columns.stride, columns.in); ++column) {
        const Phase across(columns, column);
        const Stencil stencil{
            across.first_output,     across.taps, 1, across.dilation, across.last_tap * pitch,
            -across.tap_step * pitch};
        correlate<M>({lines, stencil, outputs, columns.out, dy.pitch(), zeros,
                      dx.start(row) + column * dx.pitch(), columns.stride * dx.pitch(),
                      ceil_div(columns.in - column, columns.stride)},
                     ahead);
      }
      dx.finish(row);
    }
  });
}

// One row of dy, the padded rows of x that it was computed from, and the sums for each tap.
template <typename M>
struct RowProducts {
  const M* dy;
  const M* const* x;
  M* sums;
  int64_t count, channels, dy_pitch, x_pitch, sums_pitch;
};

// sums[ky][kx] += the sum over i of dy[i] * x[ky][i * stride + kx], for kSize x kSize taps.
template <int kSize, int kStride, typename M>
void add_row_products(const RowProducts<M> job, Lookahead& ahead) {
  // Without 32 registers, the sums of one filter row at a time.
  constexpr int kRows = kRegisterBytes == 64 && sizeof(M) == 4 ? kSize : 1;
  for (int64_t c = 0; c < job.channels; c += kWidth) {
    for (int top = 0; top < kSize; top += kRows) {
      Vec<M> products[kRows][kSize] = {};
      const auto add = [&](int64_t first, auto strip) FUSEDET_LAMBDA {
        constexpr int n = decltype(strip)::value;
        ahead.step();
        Vec<M> grads[n];
#pragma GCC unroll 4
        for (int i = 0; i < n; ++i) grads[i] = load(job.dy + (first + i) * job.dy_pitch + c);
#pragma GCC unroll 5
        for (int ky = 0; ky < kRows; ++ky) {
          const M* source = job.x[top + ky] + first * kStride * job.x_pitch + c;
#pragma GCC unroll 16
          for (int j = 0; j < (n - 1) * kStride + kSize; ++j, source += job.x_pitch) {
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
      for (; i + kProductStrip <= job.count; i += kProductStrip) add(i, Constant<kProductStrip>{});
      for (; i < job.count; ++i) add(i, Constant<1>{});
#pragma GCC unroll 25
      for (int tap = 0; tap < kRows * kSize; ++tap) {
        M* sum = job.sums + (top * kSize + tap) * job.sums_pitch + c;
        store(sum, load(sum) + products[tap / kSize][tap % kSize]);
      }
    }
  }
}

// The same for any geometry.
template <typename M>
void add_row_products(const RowProducts<M> job, const Geometry& shape) {
  const Axis& columns = shape.columns;
  for (int64_t c = 0; c < job.channels; c += kWidth) {
    for (int tap = 0; tap < shape.taps(); ++tap) {
      const M* source =
          job.x[tap / columns.taps] + tap % columns.taps * columns.dilation * job.x_pitch + c;
      Vec<M> products = {};
      for (int64_t i = 0; i < job.count; ++i) {
        products +=
            load(job.dy + i * job.dy_pitch + c) * load(source + i * columns.stride * job.x_pitch);
      }
      M* sum = job.sums + tap * job.sums_pitch + c;
      store(sum, load(sum) + products);
    }
  }
}

// The rows are split by the shape alone, so any number of threads gives the same bits.
int64_t chunk_rows(const Geometry& shape) {
  return std::max(row_grain(shape), ceil_div(shape.batch * shape.rows.out, 64));
}

int64_t chunk_count(const Geometry& shape) {
  return ceil_div(shape.batch * shape.rows.out, chunk_rows(shape));
}

template <typename T>
void grad_filter_as(const GradFilterParams& p) {
  using M = Math<T>;
  const auto& [batch, channels, multiplier, rows, columns] = p.shape;
  const int64_t outputs = p.shape.outputs(), pitch = odd_pitch(outputs);
  const int64_t table = p.shape.taps() * pitch, chunks = chunk_count(p.shape),
                per_chunk = chunk_rows(p.shape);
  M* partials = static_cast<M*>(p.workspace);
  parallel_for(chunks, 1, [&](int64_t begin, int64_t end) {
    StagedRows<T> x = staged_input<T>(p.shape, p.x, columns.padding);
    StagedRows<T> dy(p.dy, {columns.out, outputs}, 1);
    std::vector<const M*> lines(rows.taps);
    std::fill(partials + begin * table, partials + end * table, M(0));
    for (int64_t row = begin * per_chunk; row < std::min(end * per_chunk, batch * rows.out);
         ++row) {
      for (int k = 0; k < rows.taps; ++k) {
        const int64_t source = input_row(rows, row, k);
        lines[k] = (source < 0 ? x.zero_row() : x.row(source)) - columns.padding * x.pitch();
      }
      const RowProducts<M> job{dy.row(row), lines.data(), partials + row / per_chunk * table,
                               columns.out, outputs,      dy.pitch(),
                               x.pitch(),   pitch};
      const int64_t steps = strip_count(columns.out, outputs, kProductStrip);
      Lookahead ahead{x.next_rows(rows.stride, steps), dy.next_rows(1, steps)};
      const bool tuned = dispatch_tuned(
          p.shape, [&](auto size, auto stride) { add_row_products<size(), stride()>(job, ahead); });
      if (!tuned) add_row_products(job, p.shape);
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
  return chunk_count(shape) * shape.taps() * odd_pitch(shape.outputs());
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
