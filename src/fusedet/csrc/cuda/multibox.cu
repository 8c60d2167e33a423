#include "kernels/multibox.h"

#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"
#include "cuda/select.cuh"

namespace fusedet::multibox {
namespace {

// The neighbouring threads that share an anchor's logits.
constexpr int kTeam = 8;
constexpr int kMiningThreads = 1024;

// A block for each object.
__global__ void best_anchors_kernel(const MatchParams p) {
  if (p.problem.labels[blockIdx.x] == kPaddingLabel) return;
  const Box box = p.problem.boxes[blockIdx.x];
  Key best = 0;
  for (int a = threadIdx.x; a < p.problem.anchor_count; a += kBlockThreads) {
    best = larger(best, rank_key(iou(box, corners_of(p.problem.anchor(a))), a));
  }
  best = block_max(best);
  if (threadIdx.x == 0) p.best_anchors[blockIdx.x] = index_of(best);
}

__global__ void match_kernel(const MatchParams p) {
  const Problem& problem = p.problem;
  for_each_index(problem.batch * problem.anchor_count, [&](int64_t index) {
    const int64_t image = index / problem.anchor_count, a = index - image * problem.anchor_count;
    const Box anchor = corners_of(problem.anchor(int(a)));
    float best = p.threshold;
    int by_overlap = kUnmatched, by_claim = kUnmatched;
    for (int object = 0; object < problem.objects; ++object) {
      const int64_t place = image * problem.objects + object;
      if (problem.labels[place] == kPaddingLabel) continue;
      const float overlap = iou(problem.boxes[place], anchor);
      if (overlap > best) by_overlap = object;
      best = larger(overlap, best);
      if (p.best_anchors[place] == a) by_claim = object;
    }
    p.matched[index] = by_claim == kUnmatched ? by_overlap : by_claim;
  });
}

// A block for each image. Its atomics only count, so their order cannot matter.
__global__ __launch_bounds__(kMiningThreads) void mine_kernel(const MineParams p) {
  __shared__ int positives;
  const auto for_each_key = [&](const auto& body) {
    for (int a = threadIdx.x; a < p.anchor_count; a += blockDim.x)
      body(a, mining_key(p, blockIdx.x, a));
  };
  if (threadIdx.x == 0) positives = 0;
  __syncthreads();
  for_each_key([&](int, Key key) {
    if (key == 0) atomicAdd(&positives, 1);
  });
  __syncthreads();
  const int wanted = wanted_negatives(p, positives);
  const auto for_each_negative = [&](const auto& body) {
    for_each_key([&](int, Key key) {
      if (key != 0) body(key);
    });
  };
  const Key lowest = wanted > 0 ? select_highest(wanted, for_each_negative).lowest : 0;
  for_each_key([&](int a, Key key) {
    p.mined[int64_t(blockIdx.x) * p.anchor_count + a] = wanted > 0 && key != 0 && key >= lowest;
  });
}

// Whole warps, since every lane has to take part in a shuffle.
__host__ __device__ int64_t loss_threads(const LossParams& p) {
  return round_up(p.problem.batch * p.level.anchor_count() * kTeam, kWarpSize);
}

template <typename T>
__global__ void losses_kernel(const LossParams p) {
  using M = Math<T>;
  const Level& level = p.level;
  for_each_index(loss_threads(p), [&](int64_t index) {
    const int64_t image = index / kTeam / level.anchor_count();
    const int anchor = int(index / kTeam - image * level.anchor_count()), lane = int(index % kTeam);
    const int end = image < p.problem.batch ? level.values : 0;
    const int64_t offset = level.offset_of(image, anchor);
    const auto value_at = [&](int i) { return element<T>(level.map, offset + i); };
    const auto higher = [](M a, M b) { return b > a ? b : a; };
    M largest = M(-INFINITY), sum = 0;
    for (int i = kOffsets + lane; i < end; i += kTeam) largest = higher(largest, value_at(i));
    largest = across_lanes<kTeam>(largest, higher);
    for (int i = kOffsets + lane; i < end; i += kTeam) sum += std::exp(value_at(i) - largest);
    sum = across_lanes<kTeam>(sum, [](M a, M b) { return a + b; });
    if (lane == 0 && end > 0)
      store_losses(p, image, level.first_anchor + anchor, value_at, largest, sum);
  });
}

__host__ __device__ int64_t pack_total(const LossParams& p) {
  return p.problem.batch * p.level.cells * ceil_div(p.level.channels, kPackSize);
}

// A thread writes one pack of a cell, whichever anchors it belongs to.
template <typename T, bool kAligned>
__global__ void grad_kernel(const GradParams params) {
  using M = Math<T>;
  const LossParams& p = params.loss;
  const Level& level = p.level;
  const int packs = int(ceil_div(level.channels, kPackSize));
  for_each_index(pack_total(p), [&](int64_t index) {
    const int64_t row = index / packs, image = row / level.cells;
    const int c = int(index - row * packs) * kPackSize;
    const int first = level.first_anchor + int(row - image * level.cells) * level.per_cell;
    const int64_t offset = row * level.channels + c;
    const auto counts = [&](int slot) {
      return slot < level.per_cell && is_counted<M>(p, image, first + slot);
    };
    int slot = c / level.values, value = c % level.values;
    bool counted = counts(slot);
    Pack<T> grads;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i, ++value) {
      if (value == level.values) {
        value = 0;
        counted = counts(++slot);
      }
      grads.set(i, counted
                       ? gradient(p, image, first + slot, value, element<T>(level.map, offset + i))
                       : M(0));
    }
    store_pack<T, kAligned>(params.dmap, offset, pack_count(level.channels, c), grads);
  });
}

}  // namespace

void match(Context context, const MatchParams& p) {
  const Problem& problem = p.problem;
  if (problem.objects > 0) {
    launch(context, best_anchors_kernel,
           {dim3(problem.batch * problem.objects), dim3(kBlockThreads)}, p);
  }
  launch(context, match_kernel, index_grid(problem.batch * problem.anchor_count), p);
}

void mine(Context context, const MineParams& p) {
  const int threads = p.anchor_count > 4 * kBins ? kMiningThreads : kBins;
  launch(context, mine_kernel, {dim3(p.batch), dim3(threads)}, p);
}

void losses(Context context, const LossParams& p) {
  dispatch(context, [&](auto element) {
    launch(context, losses_kernel<decltype(element)>, index_grid(loss_threads(p)), p);
  });
}

void grad(Context context, const GradParams& p) {
  dispatch(context, packs_aligned(p.loss.level.channels, {p.dmap}),
           [&](auto element, auto aligned) {
             launch(context, grad_kernel<decltype(element), decltype(aligned)::value>,
                    index_grid(pack_total(p.loss)), p);
           });
}

}  // namespace fusedet::multibox
