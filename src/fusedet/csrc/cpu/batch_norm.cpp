// Every kernel streams through its rows once. Per-channel values wait in the L1 cache.
#include "kernels/batch_norm.h"

#include <vector>

#include "cpu/affine_table.h"
#include "cpu/parallel.h"

namespace fusedet::batch_norm {
namespace {

// Rows that are summed in Math<T> before their sums move to double.
constexpr int64_t kRunRows = 32;
// In values. The CPU's own prefetching falls behind while a run's sums are moved.
constexpr int64_t kAhead = 1024;

// Up to kWidth channels of one row.
struct Span {
  int64_t c, offset, mask_offset;
  int count;

  template <typename T>
  FUSEDET_INLINE Vec<Math<T>> read(const void* matrix) const {
    __builtin_prefetch(static_cast<const T*>(matrix) + offset + kAhead, 0, 2);
    return load(static_cast<const T*>(matrix) + offset, count);
  }

  template <typename T>
  FUSEDET_INLINE void write(void* matrix, const Vec<Math<T>>& values) const {
    __builtin_prefetch(static_cast<T*>(matrix) + offset + kAhead, 0, 2);
    store(static_cast<T*>(matrix) + offset, values, count);
  }

  template <typename T>
  FUSEDET_INLINE Vec<Math<T>> read_masked(const void* matrix, const uint8_t* mask) const {
    if (!mask) return read<T>(matrix);
    const uint32_t high = count > 8 ? mask[mask_offset + 1] : 0;
    return keep_bits(read<T>(matrix), mask[mask_offset] | high << 8);
  }

  FUSEDET_INLINE void write_mask(uint8_t* mask, uint32_t bits) const {
    bits &= (1u << count) - 1;
    mask[mask_offset] = uint8_t(bits);
    if (count > 8) mask[mask_offset + 1] = uint8_t(bits >> 8);
  }
};

template <typename Body>
FUSEDET_INLINE void for_each_span(int64_t channels, int64_t begin, int64_t end, const Body& body) {
  for (int64_t row = begin; row < end; ++row) {
    for_each_vector(channels, [&](int64_t c, int count) FUSEDET_LAMBDA {
      body(Span{c, row * channels + c, row * mask_bytes(channels) + c / 8, count});
    });
  }
}

template <typename Body>
void map_spans(Matrix shape, const Body& body) {
  parallel_for(shape.rows, ceil_div(kGrainElements, shape.channels),
               [&](int64_t begin, int64_t end) {
                 // A private copy tells the compiler that no store changes the captured pointers.
                 const Body local = body;
                 for_each_span(shape.channels, begin, end, local);
               });
}

// Reductions split the rows by the shape alone, so any number of threads gives the same bits.
int64_t chunk_rows(Matrix shape) {
  const int64_t rows =
      std::max(ceil_div(kGrainElements, shape.channels), ceil_div(shape.rows, 256));
  return ceil_div(rows, kRunRows) * kRunRows;
}

int64_t chunk_count(Matrix shape) { return ceil_div(shape.rows, chunk_rows(shape)); }

// Sums two quantities down every column.
//
// sum_run(begin, end, first, second) adds a run of rows onto two zeroed channel tables and returns
// a function that gives channel c's share of the totals. finish(c, totals) receives the result.
template <typename M, typename SumRun, typename Finish>
void sum_columns(Matrix shape, double* workspace, const SumRun& sum_run, const Finish& finish) {
  const int64_t channels = shape.channels, rows = chunk_rows(shape), chunks = chunk_count(shape);
  SumPair* partials = reinterpret_cast<SumPair*>(workspace);
  parallel_for(chunks, 1, [&](int64_t first_chunk, int64_t end_chunk) {
    auto first = channel_table<M>(channels), second = first;
    for (int64_t chunk = first_chunk; chunk < end_chunk; ++chunk) {
      SumPair* partial = partials + chunk * channels;
      std::fill_n(partial, channels, SumPair{});
      const int64_t end = std::min(shape.rows, (chunk + 1) * rows);
      for (int64_t begin = chunk * rows; begin < end; begin += kRunRows) {
        std::fill(first.begin(), first.end(), M(0));
        std::fill(second.begin(), second.end(), M(0));
        const auto share =
            sum_run(begin, std::min(end, begin + kRunRows), first.data(), second.data());
        for (int64_t c = 0; c < channels; ++c) partial[c] += share(c);
      }
    }
  });
  for (int64_t chunk = 1; chunk < chunks; ++chunk) {
    for (int64_t c = 0; c < channels; ++c) partials[c] += partials[chunk * channels + c];
  }
  for (int64_t c = 0; c < channels; ++c) finish(c, partials[c]);
}

template <typename T>
std::vector<Math<T>> read_row(const void* matrix, int64_t channels, int64_t row) {
  auto values = channel_table<Math<T>>(channels);
  for_each_span(channels, row, row + 1,
                [&](Span span) { store(&values[span.c], span.read<T>(matrix)); });
  return values;
}

template <typename T>
void stats_as(const StatsParams& p) {
  using M = Math<T>;
  const int64_t channels = p.shape.channels;
  std::vector<M> origin(channels);
  for (int64_t c = 0; c < channels; ++c) {
    origin[c] = origin_of(p.shape.rows, [&](int64_t row) {
      return load_one(static_cast<const T*>(p.x) + row * channels + c);
    });
  }
  // Two passes down each column of the run, on the differences from its first row.
  const auto sum_run = [&](int64_t begin, int64_t end, M* means, M* squares) {
    auto pivot = read_row<T>(p.x, channels, begin);
    const int64_t size = (end - begin) * channels;
    for_each_vector(channels, [&](int64_t c, int count) FUSEDET_LAMBDA {
      const T* column = static_cast<const T*>(p.x) + begin * channels + c;
      const Vec<M> first = load(&pivot[c]);
      Vec<M> mean = {}, sum = {};
      for (int64_t i = 0; i < size; i += channels) {
        __builtin_prefetch(column + size + i, 0, 2);
        mean += load(column + i, count) - first;
      }
      mean = mean * Vec<M>::all(M(1) / M(end - begin));
      for (int64_t i = 0; i < size; i += channels) {
        const Vec<M> d = load(column + i, count) - first - mean;
        sum += d * d;
      }
      store(means + c, mean);
      store(squares + c, sum);
    });
    return [=, &origin, pivot = std::move(pivot)](int64_t c) {
      return shifted({0, squares[c]}, double(end - begin), double(pivot[c]) - origin[c] + means[c]);
    };
  };
  sum_columns<M>(p.shape, p.workspace, sum_run,
                 [&](int64_t c, SumPair sums) { store_stats<M>(p, c, sums, origin[c]); });
}

template <typename T>
void apply_as(const ApplyParams& p) {
  using M = Math<T>;
  const auto norm = forward_table<M>(p.norm, p.shape.channels);
  const auto residual_norm = forward_table<M>(p.residual_norm, p.shape.channels);
  map_spans(p.shape, [&, p](Span span) FUSEDET_LAMBDA {
    Vec<M> y = norm(span.read<T>(p.x), span.c);
    if (p.residual) {
      const Vec<M> residual = span.read<T>(p.residual);
      y = y + (p.residual_norm.stats ? residual_norm(residual, span.c) : residual);
    }
    uint32_t blocked = 0;
    if (p.act != Activation::kIdentity) {
      blocked = bits_less_equal(y, Vec<M>::all(0));
      y = at_least(y, M(0));
    }
    if (p.act == Activation::kRelu6) {
      blocked |= bits_less_equal(Vec<M>::all(6), y);
      y = at_most(y, M(6));
    }
    span.write<T>(p.y, y);
    if (p.mask) span.write_mask(p.mask, ~blocked);
  });
}

template <typename T>
void grad_sums_as(const GradSumsParams& p) {
  using M = Math<T>;
  const auto mean = forward_table<M>({p.stats, nullptr, nullptr}, p.shape.channels).mean;
  const auto sum_run = [&](int64_t begin, int64_t end, M* sums, M* products) {
    for_each_span(p.shape.channels, begin, end, [=, mean = mean.data()](Span span) FUSEDET_LAMBDA {
      const Vec<M> g = span.read_masked<T>(p.dy, p.mask);
      store(sums + span.c, load(sums + span.c) + g);
      if (p.g) span.write<T>(p.g, g);
      if (!p.x) return;
      const Vec<M> centred = span.read<T>(p.x) - load(mean + span.c);
      store(products + span.c, load(products + span.c) + g * centred);
    });
    return [=](int64_t c) { return SumPair{sums[c], products[c]}; };
  };
  sum_columns<M>(p.shape, p.workspace, sum_run, [&](int64_t c, SumPair sums) {
    store_grad_sums<M>(p.stats, p.sums, p.shape.channels, c, sums);
  });
}

template <typename T>
void grad_input_as(const GradInputParams& p) {
  using M = Math<T>;
  const auto norm = forward_table<M>(p.norm, p.shape.channels);
  const auto correction = correction_table<M>(p);
  map_spans(p.shape, [&, p](Span span) FUSEDET_LAMBDA {
    Vec<M> g = span.read_masked<T>(p.dy, p.mask);
    if (p.dresidual) span.write<T>(p.dresidual, g);
    if (p.sums) g = g - correction(span.read<T>(p.x), span.c);
    span.write<T>(p.dx, g * load(&norm.scale[span.c]));
  });
}

template <typename T>
void add_grad_as(const AddGradParams& p) {
  map_spans(p.shape, [p](Span span) FUSEDET_LAMBDA {
    span.write<T>(p.dx, span.read<T>(p.dx) + span.read_masked<T>(p.dy, p.mask));
  });
}

}  // namespace

int64_t workspace_size(Matrix shape) { return 2 * chunk_count(shape) * shape.channels; }

void stats(Context context, const StatsParams& p) {
  dispatch(context, [&](auto element) { stats_as<decltype(element)>(p); });
}

void frozen_stats(Context context, const FrozenStatsParams& p) {
  dispatch(context, [&](auto element) {
    for (int64_t c = 0; c < p.channels; ++c) store_frozen_stats<Math<decltype(element)>>(p, c);
  });
}

void apply(Context context, const ApplyParams& p) {
  dispatch(context, [&](auto element) { apply_as<decltype(element)>(p); });
}

void grad_sums(Context context, const GradSumsParams& p) {
  dispatch(context, [&](auto element) { grad_sums_as<decltype(element)>(p); });
}

void grad_input(Context context, const GradInputParams& p) {
  dispatch(context, [&](auto element) { grad_input_as<decltype(element)>(p); });
}

void add_grad(Context context, const AddGradParams& p) {
  dispatch(context, [&](auto element) { add_grad_as<decltype(element)>(p); });
}

}  // namespace fusedet::batch_norm
