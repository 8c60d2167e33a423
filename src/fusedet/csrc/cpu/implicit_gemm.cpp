// Forward. A task stages a chunk of the grid's cells, which stays in the L2 cache, and multiplies
// it with the filter of a group of outputs.
#include "cpu/implicit_grid.h"
#include "cpu/parallel.h"

namespace fusedet::implicit_gemm {
namespace {

// What a chunk and a group's filter take of the cache, in vectors of 64 bytes.
constexpr int64_t kChunkVectors = 4096, kGroupVectors = 5120;
constexpr int64_t kMinChunkCells = 128, kMaxChunkCells = 2048, kTasksPerThread = 8;

// The steps of one block's product. Each takes a block of inputs at a tap.
int64_t step_count(const Shape& s) {
  return s.rows.taps * (has_narrow_rows(s) ? 1 : s.columns.taps * ceil_div(s.inputs, kBlock));
}

int64_t prepared_size(Context, const Shape& s) {
  return ceil_div(s.outputs, kBlock) * step_count(s) * kBlock * kWidth;
}

// For each block of outputs, b of its product: by blocks of inputs, and within those by taps.
void prepare(Context, const FilterParams& p) {
  const Shape& s = p.shape;
  const int64_t merged = has_narrow_rows(s) ? s.columns.taps : 1, steps = step_count(s);
  const int64_t inputs = s.inputs * merged, taps = s.rows.taps * s.columns.taps / merged;
  const std::vector<float> scales = batch_norm::forward_table<float>(p.folded, s.outputs).scale;
  const int64_t halves = 2 * ceil_div(s.outputs, kBlock);
  parallel_for(
      halves, ceil_div(kGrainElements, steps * kBlock * kWidth), [&](int64_t begin, int64_t end) {
        for (int64_t half = begin; half < end; ++half) {
          for (int64_t tap = 0; tap < taps; ++tap) {
            for (int64_t c = 0; c < inputs; c += kBlock) {
              const int low = std::min<int64_t>(inputs - c, kWidth);
              const int high = std::clamp<int64_t>(inputs - c - kWidth, 0, kWidth);
              const int64_t step = half / 2 * steps + c / kBlock * taps + tap;
              Pairs* const b = static_cast<Pairs*>(p.prepared) + step * kBlock + half % 2;
              transpose(
                  [&](int i) FUSEDET_LAMBDA {
                    const int64_t o = half * kWidth + i;
                    if (o >= s.outputs) return Pairs{};
                    const float* row =
                        static_cast<const float*>(p.filter) + (o * taps + tap) * inputs + c;
                    const auto scale = Vec<float>::all(scales[o]);
                    return paired(load(row, low) * scale, load(row + kWidth, high) * scale);
                  },
                  [&](int k, const Pairs& words) FUSEDET_LAMBDA { b[2 * k] = words; });
            }
          }
        }
      });
}

// How the work is cut into tasks. The chunks follow the shape alone, so any number of threads
// gives the same bits.
struct Plan {
  Grid grid;
  int64_t input_blocks, output_blocks;
  int64_t chunk, chunks, group, groups;  // cells in a chunk, and blocks of outputs in a group
  int64_t pitch;                         // the staged cells of a phase's block of inputs
  std::vector<int64_t> phases, offsets;  // those that are read, and where each step reads

  explicit Plan(const Shape& s)
      : grid(s, has_narrow_rows(s)),
        input_blocks(ceil_div(grid.inputs, kBlock)),
        output_blocks(ceil_div(s.outputs, kBlock)) {
    for (int64_t phase = 0; phase < grid.phases(); ++phase) {
      if (grid.is_read(phase)) phases.push_back(phase);
    }
    const int64_t fitting = kChunkVectors / (input_blocks * int64_t(phases.size()));
    const int64_t most =
        std::max(std::clamp(fitting, kMinChunkCells, kMaxChunkCells), 2 * grid.reach());
    chunks = ceil_div(grid.cells(), most);
    chunk = round_up(ceil_div(grid.cells(), chunks > 1 ? round_up(chunks, 2) : 1), kBlock);
    chunks = ceil_div(grid.cells(), chunk);
    group =
        std::max<int64_t>(1, std::min(kGroupVectors / (step_count(s) * kBlock),
                                      output_blocks * chunks / (kTasksPerThread * thread_count())));
    groups = ceil_div(output_blocks, group);
    group = ceil_div(output_blocks, groups);
    // A block may start at any cell of the chunk.
    pitch = (chunk + kBlock + grid.reach()) | 1;
    for (int64_t block = 0; block < input_blocks; ++block) {
      for (const Grid::Tap& tap : grid.taps) {
        const int64_t slot = std::find(phases.begin(), phases.end(), tap.phase) - phases.begin();
        offsets.push_back((slot * input_blocks + block) * pitch + tap.shift);
      }
    }
  }
};

using Moments = convolution::Moments<float>;

class Worker {
 public:
  Worker(const ForwardParams& p, const Plan& plan, const InputReader<BFloat16, kAhead>& input,
         const OutputWriter<BFloat16, kAhead>& output, GroupSums& sums)
      : p_(p),
        plan_(plan),
        input_(input),
        output_(output),
        sums_(sums),
        planes_(scratch<Pairs>(0, plan.phases.size() * plan.input_blocks * plan.pitch)),
        pixels_(scratch<int64_t>(1, plan.pitch)),
        moments_(scratch<Moments>(2, 2 * plan.output_blocks)) {}

  void operator()(int64_t task) {
    const int64_t chunk = task / plan_.groups, begin = task % plan_.groups * plan_.group;
    const int64_t end = std::min(plan_.output_blocks, begin + plan_.group);
    const int64_t filter_pitch = plan_.offsets.size() * kBlock;
    if (chunk != staged_) stage_chunk(chunk);
    const Sweep sweep = {planes_,
                         plan_.offsets,
                         pixels_,
                         plan_.chunk,
                         begin,
                         end,
                         static_cast<const Pairs*>(p_.prepared) + begin * filter_pitch,
                         filter_pitch};
    if (!p_.y_stats.stats) return write<false>(sweep);
    write<true>(sweep);
    keep_moments(chunk, begin, end);
  }

 private:
  void stage_chunk(int64_t chunk) {
    const int64_t first = chunk * plan_.chunk, count = plan_.chunk + plan_.grid.reach();
    for (size_t slot = 0; slot < plan_.phases.size(); ++slot) {
      plan_.grid.input_pixels(plan_.phases[slot], first, count, pixels_);
      stage_input(p_.shape, input_, has_narrow_rows(p_.shape), 0, plan_.input_blocks, pixels_,
                  count, planes_ + slot * plan_.input_blocks * plan_.pitch, plan_.pitch);
    }
    plan_.grid.output_pixels(first, plan_.chunk, pixels_);
    std::fill_n(pixels_ + plan_.chunk, kBlock, -1);
    staged_ = chunk;
  }

  template <bool kWithStats>
  void write(const Sweep& sweep) {
    const int64_t* const first_pixels = pixels_ + sweep.next_pixel(0);
    sweep(multiply_, [&](int64_t block, const Block& sums, const int64_t* pixels,
                         const auto& run) FUSEDET_LAMBDA {
      with_counts(p_.shape.outputs, block, [&](int low_count, int high_count) FUSEDET_LAMBDA {
        auto write_low = output_.at(block * kBlock, low_count);
        auto write_high = output_.at(block * kBlock + kWidth, high_count);
        Moments* const kept = moments_ + 2 * block;
        if (kWithStats && pixels == first_pixels) {
          kept[0] = {write_low(pixels[0], sums.rows[0][0])};
          kept[1] = {write_high(pixels[0], sums.rows[0][1])};
        }
        Moments low = {kept[0].pivot}, high = {kept[1].pivot};
        run([&](int row) FUSEDET_LAMBDA {
          const int64_t pixel = pixels[row];
          if (pixel < 0) return;
          low.add(write_low(pixel, sums.rows[row][0]));
          high.add(write_high(pixel, sums.rows[row][1]));
        });
        if (kWithStats) kept[0] += low, kept[1] += high;
      });
    });
  }

  void keep_moments(int64_t chunk, int64_t begin, int64_t end) {
    const int64_t seen =
        std::count_if(pixels_, pixels_ + plan_.chunk, [](int64_t pixel) { return pixel >= 0; });
    if (seen == 0) return;
    for (int64_t c = begin * kBlock; c < std::min(end * kBlock, p_.shape.outputs); c += kWidth) {
      moments_[c / kWidth].add_to(sums_.of(chunk) + c, seen);
    }
  }

  const ForwardParams& p_;
  const Plan& plan_;
  const InputReader<BFloat16, kAhead>& input_;
  const OutputWriter<BFloat16, kAhead>& output_;
  GroupSums& sums_;
  Pairs* const planes_;
  int64_t* const pixels_;
  Moments* const moments_;
  int64_t staged_ = -1;
  BlockMultiplier multiply_;
};

void forward(Context, const ForwardParams& p) {
  const Plan plan(p.shape);
  const InputReader<BFloat16, kAhead> input(p.input, p.shape.inputs);
  const OutputWriter<BFloat16, kAhead> output(p);
  GroupSums sums(p.y_stats.stats ? plan.chunks : 0, p.shape.outputs);
  share_tasks(plan.chunks * plan.groups, [&] { return Worker(p, plan, input, output, sums); });
  sums.store_stats<float>(p);
}

// The values under a row of taps that starts at column `left`, for any input.
Pairs gathered_taps(const Shape& s, const InputReader<BFloat16, kAhead>& input, int64_t row,
                    int64_t left) {
  float values[kBlock + kWidth] = {};
  for (int64_t tap = 0, x = left; tap < s.columns.taps; ++tap, x += s.columns.dilation) {
    if (x < 0 || x >= s.columns.x_size) continue;
    store(values + tap * s.inputs, input.at(0, s.inputs)(row * s.columns.x_size + x));
  }
  return paired(load(values), load(values + kWidth));
}

}  // namespace

void stage_input(const Shape& shape, const InputReader<BFloat16, kAhead>& input, bool merged,
                 int64_t begin, int64_t end, const int64_t* pixels, int64_t count, Pairs* planes,
                 int64_t pitch) {
  if (!merged) return stage(input, shape.inputs, begin, end, pixels, count, planes, pitch);
  const Axis a = shape.columns;
  const int64_t channels = shape.inputs, values = a.taps * channels;
  // Up to this column, a row of taps can be copied from memory as it lies.
  const int64_t last =
      input.normalized || a.dilation > 1 ? -1 : a.x_size - ceil_div(kBlock, channels);
  uint32_t kept[kWidth];
  for (int i = 0; i < kWidth; ++i)
    kept[i] = (i < values) * 0xffffu + (i + kWidth < values) * 0xffff0000u;
  for (int64_t i = 0; i < count;) {
    if (pixels[i] < 0) {
      planes[i++] = {};
      continue;
    }
    const int64_t row = pixels[i] / a.y_size, column = pixels[i] % a.y_size;
    const BFloat16* x = input.x.data + row * a.x_size * channels;
    const int64_t stop = std::min(count, i + a.y_size - column);
    for (int64_t left = column * a.stride - a.padding; i < stop; ++i, left += a.stride) {
      planes[i] = left < 0 || left > last ? gathered_taps(shape, input, row, left)
                                          : paired(x + left * channels, kept);
    }
  }
}

const Algorithm kAlgorithm = {prepared_size, backward_workspace, prepare, forward, backward};

}  // namespace fusedet::implicit_gemm
