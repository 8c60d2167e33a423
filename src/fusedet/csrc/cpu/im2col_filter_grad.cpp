// The filter's gradient: y's gradient, transposed, times the input's patches. A task takes a run of
// cells and a block of the result, which stays in the L2 cache.
#include "cpu/im2col_patches.h"

namespace fusedet::im2col {
namespace {

constexpr int64_t kBlockOutputs = 384, kWantedTasks = 16, kMinRunCells = 1024;

// Each run has its own share of the result. They follow the shape alone, so any number of threads
// gives the same bits.
struct Plan {
  int64_t cells, depth, pitch, span, spans, block, blocks, runs;

  explicit Plan(const Shape& s)
      : cells(s.batch * s.rows.y_size * s.columns.y_size),
        depth(s.rows.taps * s.columns.taps * s.inputs),
        pitch(round_up(depth, kWidth)),
        span(round_up(ceil_div(depth, ceil_div(depth, kTileColumns)), 4 * kWidth)),
        spans(ceil_div(depth, span)),
        block(round_up(ceil_div(s.outputs, ceil_div(s.outputs, kBlockOutputs)), 3 * kWidth)),
        blocks(ceil_div(s.outputs, block)),
        runs(std::clamp<int64_t>(cells / kMinRunCells, 1, ceil_div(kWantedTasks, spans * blocks))) {
  }

  // Whether the first run's share is the result itself.
  bool is_direct() const { return pitch == depth; }
};

// The tile's rows as words that go down its columns.
template <typename T, typename M = Math<T>>
std::pair<const M*, int64_t> as_words(Tile<T> tile, Region region, int slot) {
  if constexpr (kPerWord<T> == 1) {
    return {tile.data, tile.pitch};
  } else {
    const int64_t pitch = odd_pitch(region.columns);
    M* const words = scratch<M>(slot, kTileRows / 2 * pitch);
    for (int64_t row = 0; row < region.rows; row += 2) {
      const T* const source = tile.data + row * tile.pitch;
      for (int64_t c = 0; c < region.columns; c += kWidth) {
        const Vec<M> high = row + 1 < region.rows ? load(source + tile.pitch + c) : Vec<M>{};
        const Pairs both =
            highs(std::bit_cast<Pairs>(load(source + c)), std::bit_cast<Pairs>(high));
        store(words + row / 2 * pitch + c, std::bit_cast<Vec<M>>(both));
      }
    }
    return {words, pitch};
  }
}

}  // namespace

int64_t backward_workspace(const Shape& s) {
  const Plan plan(s);
  const int64_t reach =
      ceil_div(s.rows.taps, s.rows.dilation > 1 ? 1 : s.rows.stride) * s.columns.taps;
  const Panels<float> for_dx(nullptr, reach * s.outputs, s.inputs);
  return std::max(for_dx.size(), (plan.runs - plan.is_direct()) * s.outputs * plan.pitch);
}

template <typename T>
void filter_grad(const BackwardParams& p, const Source<T>& inputs, const Source<T>& grads) {
  using M = Math<T>;
  constexpr int64_t kChunk = kTileRows / 2 * kPerWord<T>;
  const Plan plan(p.shape);
  const int64_t outputs = p.shape.outputs, chunks = ceil_div(plan.cells, kChunk);
  const Patches patches = patches_of_input(p.shape);
  const Patches results = {patches.batch, patches.height, patches.width,
                           outputs,       patches.target, {patches.target}};
  const auto share_of = [&](int64_t run) {
    if (run < plan.is_direct()) return static_cast<M*>(p.dfilter);
    return static_cast<M*>(p.workspace) + (run - plan.is_direct()) * outputs * plan.pitch;
  };
  share_tasks(plan.runs * plan.spans * plan.blocks, [&] {
    return [&, x = Tile<T>(0, plan.span), dy = Tile<T>(1, plan.block)](int64_t task) {
      const int64_t run = task / (plan.spans * plan.blocks), begin = run * chunks / plan.runs;
      const int64_t k = task % plan.spans * plan.span,
                    o = task / plan.spans % plan.blocks * plan.block;
      for (int64_t chunk = begin; chunk < (run + 1) * chunks / plan.runs; ++chunk) {
        const int64_t cell = chunk * kChunk, rows = std::min(kChunk, plan.cells - cell);
        const Region of_x = {cell, rows, k, std::min(plan.span, plan.depth - k)};
        const Region of_y = {cell, rows, o, std::min(plan.block, outputs - o)};
        inputs.gather(patches, of_x, x);
        grads.gather(results, of_y, dy);
        Upcoming upcoming;
        inputs.foresee(upcoming, patches, {cell + kChunk, kChunk, k, of_x.columns});
        grads.foresee(upcoming, results, {cell + kChunk, kChunk, o, of_y.columns});
        const auto [a, a_pitch] = as_words(dy, of_y, 2);
        const auto [b, b_pitch] = as_words(x, of_x, 3);
        multiply<T>(
            {of_y.columns, round_up(of_x.columns, kWidth), ceil_div(rows, kPerWord<T>), a, 1,
             a_pitch, b, b_pitch, share_of(run) + o * plan.pitch + k, plan.pitch, chunk > begin},
            upcoming);
      }
    };
  });
  if (plan.runs == plan.is_direct()) return;
  parallel_for(outputs, ceil_div(kGrainElements, plan.runs * plan.depth),
               [&](int64_t begin, int64_t end) {
                 for (int64_t o = begin; o < end; ++o) {
                   for_each_vector(plan.depth, [&](int64_t k, int count) FUSEDET_LAMBDA {
                     Vec<M> total = {};
                     for (int64_t run = 0; run < plan.runs; ++run)
                       total += load(share_of(run) + o * plan.pitch + k);
                     store(static_cast<M*>(p.dfilter) + o * plan.depth + k, total, count);
                   });
                 }
               });
}

template void filter_grad(const BackwardParams&, const Source<float>&, const Source<float>&);
template void filter_grad(const BackwardParams&, const Source<double>&, const Source<double>&);
template void filter_grad(const BackwardParams&, const Source<BFloat16>&, const Source<BFloat16>&);

}  // namespace fusedet::im2col
