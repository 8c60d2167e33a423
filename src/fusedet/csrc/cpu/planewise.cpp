// A task takes sixteen channels of a band of an image's rows, as a plane in the L1 cache. Backward
// goes over the input's pixels, so that both gradients come from one reading of y's.
#include "cpu/parallel.h"
#include "cpu/planewise_strip.h"

namespace fusedet::planewise {
namespace {

constexpr int kAhead = 32;
constexpr int64_t kBandPixels = 512, kMinBandRows = 8;
// Backward holds the inputs and their gradients in registers.
constexpr int kBackStrip = kRegisterBytes == 64 ? 8 : 2;

// The bands follow the shape alone, so any number of threads gives the same bits.
struct Bands {
  int64_t rows, height, per_image, count, vectors;

  Bands(const Shape& s, int64_t rows, int64_t pixels_in_row)
      : rows(rows),
        height(ceil_div(rows, ceil_div(rows, std::max(kMinBandRows, kBandPixels / pixels_in_row)))),
        per_image(ceil_div(rows, height)),
        count(s.batch * per_image),
        vectors(ceil_div(s.outputs, kWidth)) {}

  // Calls body(band, image, first row, end row, first channel, channels) on all threads.
  template <typename Body>
  void for_each(int64_t channels, const Body& body) const {
    parallel_for(count * vectors, 4, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t band = task / vectors, c = task % vectors * kWidth,
                      top = band % per_image * height;
        for_each_vector(std::min<int64_t>(kWidth, channels - c),
                        [&](int64_t, int lanes) FUSEDET_LAMBDA {
                          body(band, band / per_image, top, std::min(rows, top + height), c, lanes);
                        });
      }
    });
  }
};

// A rectangle of an image of `height` by `width` pixels, which may reach beyond it.
struct Window {
  int64_t image, height, width, top, rows, left, columns;

  template <typename M, typename Read>
  FUSEDET_INLINE void stage(Vec<M>* plane, Read read) const {
    for (int64_t y = top; y < top + rows; ++y, plane += columns) {
      const int64_t end = 0 <= y && y < height ? std::min(columns, width - left) : 0;
      const int64_t first = (image * height + y) * width + left;
      int64_t i = 0;
      for (; i < std::min(-left, columns); ++i) plane[i] = {};
      for (; i < end; ++i) plane[i] = read(first + i);
      for (; i < columns; ++i) plane[i] = {};
    }
  }
};

// For each sixteen channels, a vector for each tap.
template <typename M>
void arrange_filter(const Shape& s, const M* filter, const M* scales, M* arranged) {
  const int64_t taps = s.rows.taps * s.columns.taps;
  for (int64_t c = 0; c < round_up(s.outputs, kWidth); ++c) {
    M* const lane = arranged + c / kWidth * taps * kWidth + c % kWidth;
    for (int64_t tap = 0; tap < taps; ++tap) {
      lane[tap * kWidth] = c < s.outputs ? filter[c * taps + tap] * (scales ? scales[c] : 1) : 0;
    }
  }
}

template <int kTaps, int kStride, typename M>
void correlate_row(const Vec<M>* plane, int64_t pitch, const M* weights, int64_t count,
                   Vec<M>* results) {
  const M* lines[kTaps];
  for (int row = 0; row < kTaps; ++row)
    lines[row] = reinterpret_cast<const M*>(plane + row * pitch);
  for (int64_t x = 0; x < count; x += kStrip) {
    correlate_strip<kTaps, kStride, kWidth>(lines, x * kStride * kWidth, weights,
                                            [&](int i, const Vec<M>& sum)
                                                FUSEDET_LAMBDA { results[x + i] = sum; });
  }
}

template <typename T, typename M = Math<T>>
void forward_as(const ForwardParams& p) {
  const Axis v = p.shape.rows, h = p.shape.columns;
  const Bands bands(p.shape, v.y_size, h.x_size * v.stride);
  const InputReader<T, kAhead> input(p.input, p.shape.inputs);
  const OutputWriter<T, kAhead> output(p);
  GroupSums sums(p.y_stats.stats ? bands.count : 0, p.shape.outputs);
  const auto correlate =
      for_geometry(h, []<int kTaps, int kStride> { return &correlate_row<kTaps, kStride, M>; });
  const int64_t pitch = padded_width(h);
  bands.for_each(p.shape.outputs, [&](int64_t band, int64_t image, int64_t top, int64_t bottom,
                                      int64_t c, int lanes) FUSEDET_LAMBDA {
    const int64_t rows = (bottom - top - 1) * v.stride + v.taps, width = h.y_size,
                  count = (bottom - top) * width;
    Vec<M>*const plane = scratch<Vec<M>>(0, rows * pitch), *const results =
                                                               scratch<Vec<M>>(1, count + kStrip);
    Window{image, v.x_size, h.x_size, top * v.stride - v.padding, rows, -h.padding, pitch}.stage(
        plane, input.at(c, lanes));
    const M* const weights = static_cast<const M*>(p.prepared) + c * v.taps * h.taps;
    for (int64_t y = 0; y < bottom - top; ++y)
      correlate(plane + y * v.stride * pitch, pitch, weights, width, results + y * width);
    auto write = output.at(c, lanes);
    const int64_t first = (image * v.y_size + top) * width;
    Moments<M> moments = {write(first, results[0])};
    for (int64_t i = 1; i < count; ++i) moments.add(write(first + i, results[i]));
    if (p.y_stats.stats) moments.add_to(sums.of(band) + c, count);
  });
  sums.store_stats<M>(p);
}

// A tap that reaches some of x's pixels, and where in the plane the first of them finds y's
// gradient.
struct Reach {
  int64_t tap, offset;
};

// For `count` pixels, rounded up to whole strips: turns their values into their gradients, and adds
// to the filter's.
template <typename M>
void take_gradients(const Vec<M>* plane, const std::vector<Reach>& reaches, const Vec<M>* weights,
                    Vec<M>* products, int64_t count, Vec<M>* values) {
  for (int64_t first = 0; first < count; first += kBackStrip) {
    Vec<M> x[kBackStrip], dx[kBackStrip] = {};
#pragma GCC unroll 8
    for (int i = 0; i < kBackStrip; ++i) x[i] = values[first + i];
    for (const auto [tap, offset] : reaches) {
      const Vec<M> weight = weights[tap], *const grads = plane + offset + first;
      Vec<M> product = {};
#pragma GCC unroll 8
      for (int i = 0; i < kBackStrip; ++i) {
        const Vec<M> grad = grads[i];
        dx[i] += weight * grad;
        product += x[i] * grad;
      }
      products[tap] += product;
    }
#pragma GCC unroll 8
    for (int i = 0; i < kBackStrip; ++i) values[first + i] = dx[i];
  }
}

Bands backward_bands(const Shape& s) {
  return {s, s.rows.x_size, ceil_div(s.columns.y_size, s.rows.stride)};
}

int64_t filter_size(const Shape& s) {
  return round_up(s.outputs, kWidth) * s.rows.taps * s.columns.taps;
}

template <typename T, typename M = Math<T>>
void backward_as(const BackwardParams& p) {
  const Axis v = p.shape.rows, h = p.shape.columns;
  const int64_t channels = p.shape.outputs, taps = v.taps * h.taps, size = filter_size(p.shape),
                stride = v.stride;
  const Bands bands = backward_bands(p.shape);
  const InputReader<T, kAhead> input(p.input, channels);
  const GradReader<T, kAhead> grad(p.grad);
  const InputGradWriter<T, kAhead> dx(p, input);
  GroupSums sums(p.x_sums ? bands.count : 0, channels);
  AlignedBuffer<M> filter(size);
  arrange_filter<M>(p.shape, static_cast<const M*>(p.filter), nullptr, filter.data());
  M* const shares = static_cast<M*>(p.workspace);

  // The plane starts with the first output that any of a row's or a column's taps reach.
  const int64_t margin = (v.taps - 1) / stride, left = h.padding / stride - margin;
  const int64_t widest = round_up(ceil_div(h.x_size, stride), kBackStrip),
                pitch = widest + margin + stride - 1;
  std::vector<Reach> reaches[2][2];  // by the remainders of the padded row, and of the column
  for (int64_t tap = 0; tap < taps; ++tap) {
    const int64_t i = tap / h.taps, j = tap % h.taps, column = (j + h.padding) % stride;
    reaches[i % stride][column].push_back(
        {tap, -(i / stride) * pitch + (column + h.padding - j) / stride - left});
  }

  bands.for_each(channels, [&](int64_t band, int64_t image, int64_t top, int64_t bottom, int64_t c,
                               int lanes) FUSEDET_LAMBDA {
    const int64_t first_row = (top + v.padding) / stride - margin,
                  rows = (bottom - 1 + v.padding) / stride + 1 - first_row;
    Vec<M>*const plane = scratch<Vec<M>>(0, rows * pitch), *const values =
                                                               scratch<Vec<M>>(1, widest);
    Window{image, v.y_size, h.y_size, first_row, rows, left, pitch}.stage(plane, grad.at(c, lanes));
    Vec<M> products[kMostTaps * kMostTaps], total = {}, product = {};
    std::fill_n(products, taps, Vec<M>{});
    auto read = input.at(c, lanes);
    auto write = dx.at(c, lanes, total, product);
    for (int64_t y = top; y < bottom; ++y) {
      for (int64_t column = 0; column < stride; ++column) {
        const int64_t first = (image * v.x_size + y) * h.x_size + column;
        const int64_t count = (h.x_size - column + stride - 1) >> (stride - 1),
                      padded = y + v.padding;
        for (int64_t i = 0; i < count; ++i) values[i] = read(first + i * stride);
        for (int64_t i = count; i < widest; ++i) values[i] = {};
        take_gradients(plane + ((padded >> (stride - 1)) - first_row) * pitch,
                       reaches[padded & (stride - 1)][column],
                       reinterpret_cast<const Vec<M>*>(filter.data() + c * taps), products, count,
                       values);
        for (int64_t i = 0; i < count && p.dx; ++i) write(first + i * stride, values[i]);
      }
    }
    std::memcpy(shares + band * size + c * taps, products, taps * sizeof(Vec<M>));
    if (p.x_sums) add_sums(sums.of(band) + c, Vec<M>(total), Vec<M>(product));
  });
  sums.store_grad_sums<M>(p);
  if (!p.dfilter) return;
  std::vector<double> totals(size);
  for (int64_t band = 0; band < bands.count; ++band) {
    for (int64_t i = 0; i < size; ++i) totals[i] += shares[band * size + i];
  }
  for (int64_t c = 0; c < channels; ++c) {
    const double* const lane = totals.data() + c / kWidth * taps * kWidth + c % kWidth;
    for (int64_t tap = 0; tap < taps; ++tap)
      static_cast<M*>(p.dfilter)[c * taps + tap] = M(lane[tap * kWidth]);
  }
}

int64_t backward_workspace(const Shape& s) { return backward_bands(s).count * filter_size(s); }

void prepare(Context context, const FilterParams& p) {
  dispatch_without_half(context, [&]<typename T, typename M = Math<T>>(T) {
    const std::vector<M> scales = batch_norm::forward_table<M>(p.folded, p.shape.outputs).scale;
    arrange_filter(p.shape, static_cast<const M*>(p.filter), scales.data(),
                   static_cast<M*>(p.prepared));
  });
}

void forward(Context context, const ForwardParams& p) {
  dispatch_without_half(context, [&](auto x) { forward_as<decltype(x)>(p); });
}

void backward(Context context, const BackwardParams& p) {
  dispatch_without_half(context, [&](auto x) { backward_as<decltype(x)>(p); });
}

}  // namespace

const Algorithm kAlgorithm = {[](Context, const Shape& s) { return filter_size(s); },
                              backward_workspace, prepare, forward, backward};

}  // namespace fusedet::planewise
