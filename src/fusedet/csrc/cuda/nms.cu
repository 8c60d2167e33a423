#include "kernels/nms.h"

#include "cuda/reduce.cuh"
#include "cuda/select.cuh"

namespace fusedet::nms {
namespace {

// The neighbouring threads that share an anchor's logits. A warp then writes 32 bytes of each
// class.
constexpr int kTeam = 4;
// The candidates that are suppressed together, one for each thread of a block.
constexpr int kRound = 512;

// What each kernel leaves for the next.
struct Workspace {
  Key* candidates;  // [batch, classes * per_class], in any order
  Box* boxes;       // [batch, anchor_count]
  float* scores;    // [batch, classes, anchor_count]
  int* counts;      // [batch]: how many candidates there are
};

__host__ __device__ int64_t most_candidates(const Params& p) {
  return int64_t(p.classes) * p.per_class;
}

// Whole warps, since every lane has to take part in a shuffle.
__host__ __device__ int64_t team_threads(const Params& p) {
  return round_up(p.batch * p.anchor_count * kTeam, kWarpSize);
}

template <typename T>
__global__ void decode_kernel(const Params p, const Workspace w) {
  for_each_index(team_threads(p), [&](int64_t index) {
    const int64_t row = index / kTeam, image = row / p.anchor_count;
    const int anchor = int(row - image * p.anchor_count), lane = int(index % kTeam);
    const int columns = image < p.batch ? p.first_class() + p.classes : 0;
    const T* logits = p.logits.row<T>(image, anchor);
    float largest = -INFINITY, sum = 0;
    if (p.activation == Activation::kSoftmax) {
      for (int i = lane; i < columns; i += kTeam) largest = larger(float(logits[i]), largest);
      largest = across_lanes<kTeam>(largest, [](float a, float b) { return larger(a, b); });
      for (int i = lane; i < columns; i += kTeam) sum += std::exp(float(logits[i]) - largest);
      sum = across_lanes<kTeam>(sum, [](float a, float b) { return a + b; });
    }
    if (columns == 0) return;
    const Box box = clipped_box<T>(p, image, anchor, [](const T* value) { return float(*value); });
    if (lane == 0) w.boxes[row] = box;
    if (lane == 0 && anchor == 0) w.counts[image] = 0;
    for (int label = lane; label < p.classes; label += kTeam) {
      float score = float(logits[p.first_class() + label]);
      if (p.activation == Activation::kSigmoid) score = 1 / (1 + std::exp(-score));
      if (p.activation == Activation::kSoftmax) score = std::exp(score - largest) / sum;
      w.scores[(image * p.classes + label) * p.anchor_count + anchor] = is_visible(box) ? score : 0;
    }
  });
}

// A block for each class of each image adds its best to the image's candidates. The atomics decide
// only where in that list they stand.
__global__ void candidates_kernel(const Params p, const Workspace w) {
  __shared__ int next;
  const int image = blockIdx.x / p.classes, label = blockIdx.x % p.classes;
  const float* scores = w.scores + int64_t(blockIdx.x) * p.anchor_count;
  const auto for_each_key = [&](const auto& body) {
    for (int anchor = threadIdx.x; anchor < p.anchor_count; anchor += kBlockThreads) {
      const float score = scores[anchor];
      if (!(score <= p.score_threshold)) body(Candidate{score, label, anchor}.key(p));
    }
  };
  const Selection best = select_highest(p.per_class, for_each_key);
  if (best.count == 0) return;
  if (threadIdx.x == 0) next = atomicAdd(&w.counts[image], best.count);
  __syncthreads();
  for_each_key([&](Key key) {
    if (key >= best.lowest) w.candidates[image * most_candidates(p) + atomicAdd(&next, 1)] = key;
  });
}

// Hands each thread one of the kRound highest `keys` up to `limit`, or 0, and lowers the limit.
__device__ __forceinline__ Key next_round(const Key* keys, int count, Key& limit) {
  __shared__ Key dealt[kRound];
  __shared__ int next;
  const auto for_each_key = [&](const auto& body) {
    for (int i = threadIdx.x; i < count; i += kRound) {
      if (const Key key = keys[i]; key <= limit) body(key);
    }
  };
  if (threadIdx.x == 0) next = 0;
  const Selection best = select_highest(kRound, for_each_key);
  for_each_key([&](Key key) {
    if (key >= best.lowest) dealt[atomicAdd(&next, 1)] = key;
  });
  __syncthreads();
  limit = best.lowest - 1;
  return int(threadIdx.x) < best.count ? dealt[threadIdx.x] : 0;
}

// A block for each image. In a round, the best candidate that is left is kept until none is.
__global__ __launch_bounds__(kRound) void suppress_kernel(const Params p, const Workspace w) {
  const int64_t image = blockIdx.x, first_row = image * p.detections;
  const Box* boxes = w.boxes + image * p.anchor_count;
  const int count = w.counts[image];
  Key limit = ~Key(0);
  int kept = 0;
  for (int seen = 0; seen < count && kept < p.detections; seen += kRound) {
    Key key = next_round(w.candidates + image * most_candidates(p), count, limit);
    const Candidate own = key == 0 ? Candidate{} : Candidate::of(p, key);
    const Box box = boxes[own.anchor];
    const auto yield_to = [&](int64_t label, const Box& better) {
      if ((p.across_classes || label == own.label) && overlaps(better, box, p.nms_iou)) key = 0;
    };
    if (own.score != own.score) key = 0;
    // The barriers of next_round have made the earlier rounds' rows visible.
    for (int64_t row = first_row; key != 0 && row < first_row + kept; ++row) {
      yield_to(p.kept_labels[row], p.kept_boxes[row]);
    }
    for (; kept < p.detections; ++kept) {
      const Key best = block_max<kRound>(key);
      if (best == 0) break;
      if (key == best) {
        store_row(p, image, kept, box, own.score, own.label);
        key = 0;
      } else if (key != 0) {
        const Candidate winner = Candidate::of(p, best);
        yield_to(winner.label, boxes[winner.anchor]);
      }
    }
  }
  for (int row = kept + threadIdx.x; row < p.detections; row += kRound) {
    store_row(p, image, row, {}, 0, kPaddingLabel);
  }
}

}  // namespace

int64_t workspace_bytes(const Params& p) {
  const int64_t per_anchor = sizeof(Box) + p.classes * sizeof(float);
  return p.batch * (most_candidates(p) * sizeof(Key) + p.anchor_count * per_anchor + sizeof(int));
}

void detect(Context context, const Params& p, void* workspace) {
  Workspace w;
  w.candidates = static_cast<Key*>(workspace);
  w.boxes = reinterpret_cast<Box*>(w.candidates + p.batch * most_candidates(p));
  w.scores = reinterpret_cast<float*>(w.boxes + p.batch * p.anchor_count);
  w.counts = reinterpret_cast<int*>(w.scores + p.batch * p.classes * p.anchor_count);
  dispatch(context, [&](auto element) {
    launch(context, decode_kernel<decltype(element)>, index_grid(team_threads(p)), p, w);
  });
  launch(context, candidates_kernel, {dim3(p.batch * p.classes), dim3(kBlockThreads)}, p, w);
  launch(context, suppress_kernel, {dim3(p.batch), dim3(kRound)}, p, w);
}

}  // namespace fusedet::nms
