// A task takes a run of pixels and a block of channels, whose part of the filter stays in the L2
// cache. Backward makes both gradients from one reading of dy.
#include "kernels/pointwise.h"

#include "cpu/affine_table.h"
#include "cpu/matmul.h"
#include "cpu/parallel.h"

namespace fusedet::pointwise {
namespace {

constexpr int64_t kChunkPixels = 60, kBlockValues = 1 << 16, kBlockMultiple = 64;
constexpr int64_t kMinRunPixels = 768, kMaxRuns = 32;

// Splits `total` into nearly equal parts. They follow the shape alone, so any number of threads
// gives the same bits.
struct Parts {
  int64_t total, size, count;

  Parts(int64_t whole, int64_t wanted, int64_t multiple)
      : total(whole),
        size(round_up(ceil_div(whole, wanted), multiple)),
        count(ceil_div(whole, size)) {}

  int64_t begin(int64_t part) const { return part * size; }
  int64_t length(int64_t part) const { return std::min(size, total - part * size); }
};

Parts runs_of(int64_t pixels) {
  const int64_t wanted = std::clamp<int64_t>(pixels / kMinRunPixels / 2 * 2, 2, kMaxRuns);
  return {pixels, wanted, 1};
}

Parts blocks_of(int64_t channels, int64_t depth) {
  return {channels, ceil_div(channels * depth, kBlockValues), kBlockMultiple};
}

// Rows of a matrix in memory: `width` values of each, from `start` on.
template <typename M>
struct Rows {
  M* start;
  int64_t pitch, width;

  Rows from(int64_t row) const { return {start + row * pitch, pitch, width}; }
  bool whole_vectors() const { return width % kWidth == 0; }
};

template <typename M>
void copy_rows(M* target, int64_t target_pitch, const M* source, int64_t source_pitch,
               int64_t count, int64_t width) {
  for (int64_t row = 0; row < count; ++row, target += target_pitch, source += source_pitch) {
    for_each_vector(width, [&](int64_t c, int lanes) FUSEDET_LAMBDA {
      store(target + c, load(source + c, lanes), lanes);
    });
  }
}

// Names the chunks of two tensors as all that the next product needs.
template <typename M>
Product<M> lookahead(Rows<const M> read, Rows<const M> other) {
  // A block of a wider row is not one range of memory.
  const int64_t pitch = other.width == other.pitch ? other.pitch : 0;
  return {.rows = kChunkPixels,
          .depth = kChunkPixels,
          .a = read.start,
          .a_row_step = read.pitch,
          .b = other.start,
          .b_pitch = pitch};
}

// result = source * matrix for `count` rows. The matrix and `spare` have rows of `pitch` values.
template <typename M>
void multiply_rows(Rows<M> result, Rows<const M> source, int64_t count, const M* matrix, M* spare,
                   int64_t pitch, const Product<M>& next) {
  const bool direct = result.whole_vectors();
  multiply<M>({count, round_up(result.width, kWidth), source.width, source.start, source.pitch, 1,
               matrix, pitch, direct ? result.start : spare, direct ? result.pitch : pitch, false},
              &next);
  if (!direct) copy_rows(result.start, result.pitch, spare, pitch, count, result.width);
}

template <typename M>
void forward_as(const ForwardParams& p) {
  const auto [pixels, inputs, outputs] = p.shape;
  const Parts runs = runs_of(pixels), blocks = blocks_of(outputs, inputs);
  const int64_t pitch = odd_pitch(blocks.length(0));
  parallel_for(blocks.count * runs.count, 1, [&](int64_t begin, int64_t end) {
    AlignedBuffer<M> transposed(inputs * pitch), spare(kChunkPixels * pitch);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t block = task / runs.count, run = task % runs.count;
      const int64_t first = blocks.begin(block), width = blocks.length(block);
      if (task == begin || run == 0) {
        const M* filter = static_cast<const M*>(p.filter) + first * inputs;
        for (int64_t o = 0; o < width; ++o) {
          for (int64_t i = 0; i < inputs; ++i) transposed.data()[i * pitch + o] = *filter++;
        }
      }
      const Rows<const M> x{static_cast<const M*>(p.x), inputs, inputs};
      const Rows<M> y{static_cast<M*>(p.y) + first, outputs, width};
      const int64_t stop = runs.begin(run) + runs.length(run);
      for (int64_t row = runs.begin(run); row < stop; row += kChunkPixels) {
        const int64_t count = std::min(kChunkPixels, stop - row), next = row + count;
        multiply_rows(y.from(row), x.from(row), count, transposed.data(), spare.data(), pitch,
                      lookahead<M>(x.from(next), {y.from(next).start, outputs, width}));
      }
    }
  });
}

// Each chunk's products stay in the cache until they are normalised.
template <typename M>
void infer_as(const InferParams& p) {
  using batch_norm::Activation;
  const auto [pixels, inputs, outputs] = p.shape;
  const Parts runs = runs_of(pixels), blocks = blocks_of(outputs, inputs);
  const int64_t pitch = odd_pitch(blocks.length(0));
  const auto norm = batch_norm::forward_table<M>(p.norm, outputs);
  const M low = p.act == Activation::kIdentity ? -INFINITY : 0;
  const M high = p.act == Activation::kRelu6 ? 6 : INFINITY;
  const M* const residual = static_cast<const M*>(p.residual);
  const Rows<const M> x{static_cast<const M*>(p.x), inputs, inputs};
  M* const y = static_cast<M*>(p.y);
  parallel_for(blocks.count * runs.count, 1, [&](int64_t begin, int64_t end) {
    AlignedBuffer<M> products(kChunkPixels * pitch);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t block = task / runs.count, run = task % runs.count;
      const int64_t first = blocks.begin(block), width = blocks.length(block);
      const int64_t stop = runs.begin(run) + runs.length(run);
      for (int64_t row = runs.begin(run); row < stop; row += kChunkPixels) {
        const int64_t count = std::min(kChunkPixels, stop - row), start = row * outputs + first;
        const Product<M> next = lookahead<M>(x.from(row + count), {y + start, outputs, width});
        multiply<M>({count, round_up(width, kWidth), inputs, x.from(row).start, x.pitch, 1,
                     static_cast<const M*>(p.matrix) + first, matrix_pitch(outputs),
                     products.data(), pitch, false},
                    &next);
        for (int64_t pixel = 0; pixel < count; ++pixel) {
          const M* const source = products.data() + pixel * pitch;
          const int64_t at = start + pixel * outputs;
          for_each_vector(width, [=, &norm](int64_t c, int lanes) FUSEDET_LAMBDA {
            Vec<M> value = norm(load(source + c), first + c);
            if (residual) value += load(residual + at + c, lanes);
            store(y + at + c, at_most(at_least(value, low), high), lanes);
          });
        }
      }
    }
  });
}

template <typename M>
void backward_as(const BackwardParams& p) {
  const auto [pixels, inputs, outputs] = p.shape;
  const Parts runs = runs_of(pixels), blocks = blocks_of(inputs, outputs);
  const int64_t pitch = odd_pitch(blocks.length(0));
  M* const partials = static_cast<M*>(p.workspace);
  parallel_for(blocks.count * runs.count, 1, [&](int64_t begin, int64_t end) {
    AlignedBuffer<M> filter(p.dx ? outputs * pitch : 0), sums(p.dfilter ? outputs * pitch : 0),
        spare(kChunkPixels * pitch);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t block = task / runs.count, run = task % runs.count;
      const int64_t first = blocks.begin(block), width = blocks.length(block);
      if (p.dx && (task == begin || run == 0)) {
        const M* source = static_cast<const M*>(p.filter) + first;
        copy_rows(filter.data(), pitch, source, inputs, outputs, width);
      }
      const Rows<const M> x{static_cast<const M*>(p.x) + first, inputs, width},
          dy{static_cast<const M*>(p.dy), outputs, outputs};
      const int64_t start = runs.begin(run), stop = start + runs.length(run);
      for (int64_t row = start; row < stop; row += kChunkPixels) {
        const int64_t count = std::min(kChunkPixels, stop - row);
        if (p.dx) {
          const Rows<M> dx{static_cast<M*>(p.dx) + first, inputs, width};
          multiply_rows(dx.from(row), dy.from(row), count, filter.data(), spare.data(), pitch,
                        lookahead(dy.from(row + count), x.from(row)));
        }
        if (!p.dfilter) continue;
        Rows<const M> source = x.from(row);
        if (!source.whole_vectors()) {
          copy_rows(spare.data(), pitch, source.start, inputs, count, width);
          source = {spare.data(), pitch, width};
        }
        const M* next_dx = p.dx ? static_cast<M*>(p.dx) + (row + count) * inputs : x.start;
        const Product<M> next = lookahead<M>(dy.from(row + count), {next_dx, inputs, width});
        multiply<M>({outputs, round_up(width, kWidth), count, dy.from(row).start, 1, outputs,
                     source.start, source.pitch, sums.data(), pitch, row > start},
                    &next);
      }
      if (!p.dfilter) continue;
      M* partial = partials + run * outputs * inputs + first;
      copy_rows(partial, inputs, sums.data(), pitch, outputs, width);
    }
  });
  const int64_t size = p.dfilter ? outputs * inputs : 0;
  parallel_for(size, kGrainElements, [&](int64_t begin, int64_t end) {
    for_each_vector(end - begin, [&](int64_t i, int lanes) FUSEDET_LAMBDA {
      Vec<M> total = {};
      for (int64_t run = 0; run < runs.count; ++run)
        total += load(partials + run * size + begin + i, lanes);
      store(static_cast<M*>(p.dfilter) + begin + i, total, lanes);
    });
  });
}

}  // namespace

int64_t workspace_size(Shape shape) {
  return runs_of(shape.pixels).count * shape.outputs * shape.inputs;
}

void forward(Context context, const ForwardParams& p) {
  context.dtype == Dtype::kFloat64 ? forward_as<double>(p) : forward_as<float>(p);
}

int64_t matrix_pitch(int64_t outputs) { return odd_pitch(outputs); }

void infer(Context context, const InferParams& p) {
  context.dtype == Dtype::kFloat64 ? infer_as<double>(p) : infer_as<float>(p);
}

void backward(Context context, const BackwardParams& p) {
  context.dtype == Dtype::kFloat64 ? backward_as<double>(p) : backward_as<float>(p);
}

}  // namespace fusedet::pointwise
