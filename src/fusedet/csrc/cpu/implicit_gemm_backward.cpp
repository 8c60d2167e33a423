// Backward. A task takes a run of the grid's cells and a group of inputs, whose part of the filter
// and of its gradient stay in the L2 cache. Both gradients come from one reading of y's.
#include "cpu/implicit_grid.h"
#include "cpu/parallel.h"

namespace fusedet::implicit_gemm {
namespace {

// What a chunk and a group's sums take of the cache, in vectors of 64 bytes.
constexpr int64_t kChunkVectors = 8192, kGroupVectors = 20480;
constexpr int64_t kMinChunkCells = 256, kMaxChunkCells = 1024;
// Each run has its own share of the filter's gradient, which has to be written and summed.
constexpr int64_t kMinRunCells = 3000, kMaxTasks = 32;

// How the work is cut into tasks. The runs and chunks follow the shape alone, so any number of
// threads gives the same bits.
struct Plan {
  bool merged;
  Grid grid;
  int64_t input_blocks, output_blocks, taps;
  int64_t group, groups;     // blocks of inputs in a group
  int64_t chunk, run, runs;  // cells in a chunk, and in a run of whole chunks
  int64_t pitch;             // the staged cells of a block of outputs

  Plan(const Shape& s, bool with_dx)
      : merged(has_narrow_rows(s) && !with_dx),
        grid(s, merged),
        input_blocks(ceil_div(grid.inputs, kBlock)),
        output_blocks(ceil_div(s.outputs, kBlock)),
        taps(grid.taps.size()) {
    split_inputs(ceil_div(
        input_blocks, std::max<int64_t>(1, kGroupVectors / (output_blocks * taps * 2 * kBlock))));
    runs = std::clamp<int64_t>(grid.cells() / kMinRunCells / 2 * 2, 1, ceil_div(kMaxTasks, groups));
    if (runs * input_blocks % 2 && grid.cells() >= 2 * kMinChunkCells) ++runs;
    run = ceil_div(grid.cells(), runs);
    const int64_t fitting =
        std::clamp(kChunkVectors / (output_blocks + group), kMinChunkCells, kMaxChunkCells);
    const int64_t chunks = ceil_div(run, std::max(fitting, 2 * grid.reach()));
    chunk = round_up(ceil_div(run, chunks), kBlock);
    run = chunk * chunks;
    runs = ceil_div(grid.cells(), run);
    pitch = (grid.reach() + chunk + kBlock) | 1;
    split_inputs(std::max(groups, ceil_div(thread_count(), runs)));
  }

  void split_inputs(int64_t parts) {
    group = ceil_div(input_blocks, parts);
    groups = ceil_div(input_blocks, group);
  }
};

int64_t filter_size(const Shape& s) { return s.outputs * s.rows.taps * s.columns.taps * s.inputs; }

class Worker {
 public:
  Worker(const BackwardParams& p, const Plan& plan, const GradReader<BFloat16, kAhead>& grad,
         const InputGradWriter<BFloat16, kAhead>& dx, GroupSums& sums)
      : p_(p),
        plan_(plan),
        grid_(plan.grid),
        grad_(grad),
        dx_(dx),
        sums_(sums),
        grads_(scratch<Pairs>(0, plan.output_blocks * plan.pitch)),
        pixels_(scratch<int64_t>(1, plan.pitch)),
        totals_(scratch<Vec<float>>(2, 4 * plan.group)),
        filter_(scratch<Pairs>(3, p.dx ? blocks() * kBlock : 0)),
        filter_grad_(scratch<Block>(4, p.dfilter ? blocks() : 0)),
        paired_grads_(scratch<Pairs>(5, plan.chunk + 2 * grid_.reach())),
        inputs_(scratch<Pairs>(6, plan.group * plan.chunk)),
        turned_inputs_(scratch<Pairs>(7, grid_.phases() * plan.group * plan.chunk)),
        offsets_(grid_.phases()),
        consecutive_(plan.chunk / kBlock) {
    for_each_step([&](int64_t block, int64_t tap) {
      const auto [phase, shift] = grid_.taps[tap];
      offsets_[phase].push_back(block * plan.pitch + grid_.reach() - shift);
    });
    for (size_t step = 0; step < consecutive_.size(); ++step) consecutive_[step] = step * kBlock;
  }

  void operator()(int64_t task) {
    const int64_t run = task % plan_.runs, begin = task / plan_.runs * plan_.group;
    const bool is_new = begin != begin_;
    begin_ = begin;
    end_ = std::min(plan_.input_blocks, begin + plan_.group);
    if (p_.dx && is_new) pack_filter();
    const int64_t first = run * plan_.run, last = std::min(grid_.cells(), first + plan_.run);
    for (int64_t cell = first; cell < last; cell += plan_.chunk) {
      const int64_t count = grid_.reach() + plan_.chunk;
      grid_.output_pixels(cell - grid_.reach(), count, pixels_);
      stage(grad_, p_.shape.outputs, 0, plan_.output_blocks, pixels_, count, grads_, plan_.pitch);
      if (p_.dfilter) turn_inputs(cell);
      if (p_.dx) input_grad(cell, sums_.of(run));
      if (p_.dfilter)
        add_filter_grad(cell > first, cell + plan_.chunk < last ? nullptr : share_of(run));
    }
  }

 private:
  // The blocks of a group's part of the filter.
  int64_t blocks() const { return plan_.group * plan_.taps * plan_.output_blocks; }

  // Calls body(block of outputs, tap) for the steps of dx's products, phase by phase.
  template <typename Body>
  void for_each_step(const Body& body) const {
    for (int64_t phase = 0; phase < grid_.phases(); ++phase) {
      for (int64_t block = 0; block < plan_.output_blocks; ++block) {
        for (int64_t tap = 0; tap < plan_.taps; ++tap) {
          if (grid_.taps[tap].phase == phase) body(block, tap);
        }
      }
    }
  }

  // For each of the group's blocks, b of dx's products.
  void pack_filter() {
    const int64_t outputs = p_.shape.outputs, inputs = p_.shape.inputs;
    const int64_t steps = plan_.taps * plan_.output_blocks;
    Pairs* step = filter_;
    for_each_step([&](int64_t output_block, int64_t tap) {
      for (int k = 0; k < kWidth; ++k) {
        for (int64_t half = 0; half < 2 * (end_ - begin_); ++half) {
          const int64_t c = begin_ * kBlock + half * kWidth, o = output_block * kBlock + k;
          const auto read = [&](int64_t o) FUSEDET_LAMBDA {
            const float* row =
                static_cast<const float*>(p_.filter) + (o * plan_.taps + tap) * inputs + c;
            __builtin_prefetch(row + inputs, 0, 2);
            return load(row, o < outputs ? std::clamp<int64_t>(inputs - c, 0, kWidth) : 0);
          };
          step[half / 2 * steps * kBlock + 2 * k + half % 2] = paired(read(o), read(o + kWidth));
        }
      }
      step += kBlock;
    });
  }

  void input_grad(int64_t first, SumPair* sums) {
    std::fill_n(totals_, 4 * plan_.group, Vec<float>{});
    const Pairs* filter = filter_;
    for (int64_t phase = 0; phase < grid_.phases(); ++phase) {
      const int64_t steps = offsets_[phase].size();
      grid_.input_pixels(phase, first, plan_.chunk, pixels_);
      std::fill_n(pixels_ + plan_.chunk, kBlock, -1);
      write({grads_, offsets_[phase], pixels_, plan_.chunk, begin_, end_, filter,
             plan_.taps * plan_.output_blocks * kBlock});
      filter += steps * kBlock;
    }
    const float* totals = reinterpret_cast<const float*>(totals_);
    for (int64_t c = begin_ * kBlock, i = 0; c < std::min(end_ * kBlock, p_.shape.inputs);
         ++c, ++i) {
      sums[c] += {totals[i], totals[i + plan_.group * kBlock]};
    }
  }

  void write(const Sweep& sweep) {
    sweep(multiply_, [&](int64_t block, const Block& sums, const int64_t* pixels,
                         const auto& run) FUSEDET_LAMBDA {
      with_counts(p_.shape.inputs, block, [&](int low_count, int high_count) FUSEDET_LAMBDA {
        Vec<float> total[2] = {}, product[2] = {};
        auto write_low = dx_.at(block * kBlock, low_count, total[0], product[0]);
        auto write_high = dx_.at(block * kBlock + kWidth, high_count, total[1], product[1]);
        run([&](int row) FUSEDET_LAMBDA {
          const int64_t pixel = pixels[row];
          if (pixel < 0) return;
          write_low(pixel, sums.rows[row][0]);
          write_high(pixel, sums.rows[row][1]);
        });
        for (int half = 0; half < 2; ++half) {
          totals_[2 * (block - begin_) + half] += total[half];
          totals_[2 * (plan_.group + block - begin_) + half] += product[half];
        }
      });
    });
  }

  // The filter's gradient sums over cells. A cell pairs with the one half a chunk on, since those
  // pairs, unlike neighbours, stay pairs under any tap's shift.
  void turn_inputs(int64_t first) {
    const int64_t half = plan_.chunk / 2;
    for (int64_t phase = 0; phase < grid_.phases(); ++phase) {
      if (offsets_[phase].empty()) continue;
      grid_.input_pixels(phase, first, plan_.chunk, pixels_);
      stage_input(p_.shape, dx_.input, plan_.merged, begin_, end_, pixels_, plan_.chunk, inputs_,
                  plan_.chunk);
      for (int64_t block = 0; block < end_ - begin_; ++block) {
        for (int64_t cell = 0; cell < half; cell += kWidth) {
          const Pairs* x = inputs_ + block * plan_.chunk + cell;
          Pairs* a = turned_inputs(phase, block) + 2 * cell;
          transpose([&](int i) FUSEDET_LAMBDA { return lows(x[i], x[i + half]); },
                    [&](int i, const Pairs& words) FUSEDET_LAMBDA { a[i] = words; });
          transpose([&](int i) FUSEDET_LAMBDA { return highs(x[i], x[i + half]); },
                    [&](int i, const Pairs& words) FUSEDET_LAMBDA { a[kWidth + i] = words; });
        }
      }
    }
  }

  Pairs* turned_inputs(int64_t phase, int64_t block) const {
    return turned_inputs_ + (phase * plan_.group + block) * plan_.chunk;
  }

  // Its rows are inputs, and its columns outputs.
  Block& filter_grad(int64_t output_block, int64_t block, int64_t tap) const {
    return filter_grad_[(output_block * plan_.group + block) * plan_.taps + tap];
  }

  // After a run's last chunk, the sums go to `target`.
  void add_filter_grad(bool accumulate, float* target) {
    const int64_t half = plan_.chunk / 2, reach = grid_.reach();
    for (int64_t output_block = 0; output_block < plan_.output_blocks; ++output_block) {
      const Pairs* grads = grads_ + output_block * plan_.pitch;
      Pairs* const b = paired_grads_;
      for (int64_t cell = 0; cell < reach + half; ++cell) {
        const Pairs early = grads[cell], late = grads[cell + half];
        b[2 * cell] = lows(early, late);
        b[2 * cell + 1] = highs(early, late);
      }
      for (int64_t block = 0; block < end_ - begin_; ++block) {
        for (int64_t tap = 0; tap < plan_.taps; ++tap) {
          const auto [phase, shift] = grid_.taps[tap];
          // Sums that go straight to the target all pass through one block.
          Block& sums =
              target && !accumulate ? *filter_grad_ : filter_grad(output_block, block, tap);
          const BlockProduct product = {turned_inputs(phase, block),
                                        consecutive_.data(),
                                        b + 2 * (reach - shift),
                                        plan_.chunk / kBlock,
                                        &sums,
                                        accumulate};
          target ? store_filter_grad(product, target, output_block, begin_ + block, tap)
                 : multiply_(product);
        }
      }
    }
  }

  // The first run writes to the result, and the others to the workspace.
  float* share_of(int64_t run) const {
    if (run == 0) return static_cast<float*>(p_.dfilter);
    return static_cast<float*>(p_.workspace) + (run - 1) * filter_size(p_.shape);
  }

  void store_filter_grad(const BlockProduct& last, float* target, int64_t output_block,
                         int64_t block, int64_t tap) {
    const int64_t pitch = plan_.taps * grid_.inputs,
                  outputs = p_.shape.outputs - output_block * kBlock;
    float* const corner =
        target + output_block * kBlock * pitch + tap * grid_.inputs + block * kBlock;
    multiply_(last, [=](int row) FUSEDET_LAMBDA {
      __builtin_prefetch(corner + row * pitch, 1, 2);
      __builtin_prefetch(corner + row * pitch + kWidth, 1, 2);
    });
    const int64_t inputs = std::min<int64_t>(kBlock, grid_.inputs - block * kBlock);
    for_each_vector(inputs, [&](int64_t c, int count) FUSEDET_LAMBDA {
      for (int o = 0; o < kBlock; o += kWidth) {
        transpose([&](int i) FUSEDET_LAMBDA { return last.c->rows[c + i][o / kWidth]; },
                  [&](int i, const Vec<float>& row) FUSEDET_LAMBDA {
                    if (o + i < outputs) store(corner + (o + i) * pitch + c, row, count);
                  });
      }
    });
  }

  const BackwardParams& p_;
  const Plan& plan_;
  const Grid& grid_;
  const GradReader<BFloat16, kAhead>& grad_;
  const InputGradWriter<BFloat16, kAhead>& dx_;
  GroupSums& sums_;
  Pairs* const grads_;  // the staged gradient of y
  int64_t* const pixels_;
  Vec<float>* const totals_;  // a chunk's sums for the input's norm: the group's first, then second
  Pairs* const filter_;
  Block* const filter_grad_;
  Pairs *const paired_grads_, *const inputs_, *const turned_inputs_;
  std::vector<std::vector<int64_t>> offsets_;  // of dx's steps, for each phase
  std::vector<int64_t> consecutive_;           // of the steps of the filter's gradient
  int64_t begin_ = -1, end_ = -1;              // the group's blocks of inputs
  BlockMultiplier multiply_;
};

}  // namespace

int64_t backward_workspace(const Shape& shape) {
  return (std::max(Plan(shape, false).runs, Plan(shape, true).runs) - 1) * filter_size(shape);
}

void backward(Context, const BackwardParams& p) {
  const Plan plan(p.shape, p.dx);
  const InputReader<BFloat16, kAhead> input(p.input, p.shape.inputs);
  const GradReader<BFloat16, kAhead> grad(p.grad);
  const InputGradWriter<BFloat16, kAhead> dx(p, input);
  GroupSums sums(plan.runs, p.shape.inputs);
  share_tasks(plan.groups * plan.runs, [&] { return Worker(p, plan, grad, dx, sums); });
  sums.store_grad_sums<float>(p);
  if (!p.dfilter) return;
  add_shares(static_cast<float*>(p.dfilter), static_cast<const float*>(p.workspace), plan.runs - 1,
             filter_size(p.shape));
}

}  // namespace fusedet::implicit_gemm
