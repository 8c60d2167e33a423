#include "kernels/nms.h"

#include <bit>
#include <utility>
#include <vector>

#include "cpu/exponentials.h"
#include "cpu/parallel.h"

namespace fusedet::nms {
namespace {

using Floats = Vec<float>;

// exp(x) for x <= 0, down to 0 itself, since a threshold of 0 tells that from a tiny score.
FUSEDET_INLINE FloatRegister vanishing_exp(FloatRegister x) {
  constexpr float kZero = -104.0f, kLow = -80.0f, kLift = 32.0f, kExpOfMinusLift = 1.26641655e-14f;
  const FloatRegister scale = x < kLow ? kExpOfMinusLift : 1.0f - FloatRegister{};
  return exp_of_negative(x < kLow ? x + kLift : x) * (x < kZero ? 0.0f : scale);
}

FUSEDET_INLINE FloatRegister sigmoid(FloatRegister logit) {
  constexpr float kZero = -88.7228317f;  // Below it, the reference's exp(-logit) overflows.
  const FloatRegister decay = vanishing_exp(logit < 0 ? logit : -logit);
  return (logit < kZero ? 0.0f : logit < 0 ? decay : 1.0f) / (1.0f + decay);
}

// In place, over `count` values in whole registers.
void softmax(FloatRegister* values, int count) {
  constexpr int kLanes = Floats::kLanes;
  const int registers = int(ceil_div(count, kLanes));
  Simd<int32_t, kLanes> lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = (registers - 1) * kLanes + lane;
  values[registers - 1] = lanes < count ? values[registers - 1] : -INFINITY;
  FloatRegister tops = values[0], sums = {};
  for (int i = 1; i < registers; ++i) tops = values[i] > tops ? values[i] : tops;
  float largest = tops[0], sum = 0;
  for (int lane = 1; lane < kLanes; ++lane) largest = larger(tops[lane], largest);
  for (int i = 0; i < registers; ++i) sums += values[i] = vanishing_exp(values[i] - largest);
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  for (int i = 0; i < registers; ++i) values[i] *= 1 / sum;
}

// Converts an anchor's logits to scores, in the same columns.
template <typename T>
void score_row(const T* logits, int columns, Activation activation, float* scores) {
  if constexpr (std::is_same_v<T, double>) {
    std::copy_n(logits, columns, scores);
  } else {
    for_each_vector(columns,
                    [&](int64_t c, int count) { store(scores + c, load(logits + c, count)); });
  }
  FloatRegister* registers = reinterpret_cast<FloatRegister*>(scores);
  if (activation == Activation::kSoftmax) softmax(registers, columns);
  if (activation == Activation::kSigmoid) {
    for (int i = 0; i * Floats::kLanes < columns; ++i) registers[i] = sigmoid(registers[i]);
  }
}

// Keeps the `count` highest keys, with the lowest of them last.
void keep_highest(std::vector<Key>& keys, size_t count) {
  if (keys.size() <= count) return;
  std::nth_element(keys.begin(), keys.begin() + count - 1, keys.end(), std::greater<>());
  keys.resize(count);
}

// Each class's best, in any order. It decodes the boxes of their anchors, and few others.
template <typename T>
std::vector<Key> candidates_of(const Params& p, int64_t image, std::vector<Box>& boxes) {
  const int columns = p.first_class() + p.classes;
  // A column's floor rises whenever its class has gathered twice as many as it may keep.
  AlignedBuffer<float> scores(columns), floors(columns);
  std::fill_n(floors.data(), columns, p.score_threshold);
  std::vector<std::vector<Key>> by_class(p.classes);
  for (int anchor = 0; anchor < p.anchor_count; ++anchor) {
    score_row(p.logits.row<T>(image, anchor), columns, p.activation, scores.data());
    bool decoded = false;
    for_each_vector(columns, [&](int64_t first, int count) {
      uint32_t passing = ~bits_less_equal(load(scores.data() + first), load(floors.data() + first));
      passing &= (1u << count) - 1 - (first == 0 ? p.first_class() : 0);
      if (passing && !std::exchange(decoded, true)) {
        boxes[anchor] =
            clipped_box<T>(p, image, anchor, [](const T* x) { return float(load_one(x)); });
      }
      for (; passing && is_visible(boxes[anchor]); passing &= passing - 1) {
        const int column = int(first) + std::countr_zero(passing), label = column - p.first_class();
        std::vector<Key>& keys = by_class[label];
        keys.push_back(Candidate{scores.data()[column], label, anchor}.key(p));
        if (keys.size() < 2 * size_t(p.per_class)) continue;
        keep_highest(keys, p.per_class);
        floors.data()[column] = Candidate::of(p, keys.back()).score;
      }
    });
  }
  std::vector<Key> candidates;
  for (std::vector<Key>& keys : by_class) {
    keep_highest(keys, p.per_class);
    candidates.insert(candidates.end(), keys.begin(), keys.end());
  }
  return candidates;
}

void suppress(const Params& p, int64_t image, std::vector<Key> keys,
              const std::vector<Box>& boxes) {
  std::vector<std::vector<Box>> kept_by_class(p.classes);
  int kept = 0;
  std::make_heap(keys.begin(), keys.end());
  for (; !keys.empty() && kept < p.detections; keys.pop_back()) {
    std::pop_heap(keys.begin(), keys.end());
    const auto [score, label, anchor] = Candidate::of(p, keys.back());
    const Box box = boxes[anchor];
    std::vector<Box>& rivals = kept_by_class[p.across_classes ? 0 : label];
    const auto beats_it = [&](const Box& rival) { return overlaps(rival, box, p.nms_iou); };
    if (std::isnan(score) || std::any_of(rivals.begin(), rivals.end(), beats_it)) continue;
    rivals.push_back(box);
    store_row(p, image, kept++, box, score, label);
  }
  for (; kept < p.detections; ++kept) store_row(p, image, kept, {}, 0, kPaddingLabel);
}

}  // namespace

int64_t workspace_bytes(const Params&) { return 0; }

void detect(Context context, const Params& p, void*) {
  dispatch(context, [&](auto element) {
    parallel_for(p.batch, 1, [&](int64_t begin, int64_t end) {
      std::vector<Box> boxes(p.anchor_count);
      for (int64_t image = begin; image < end; ++image) {
        suppress(p, image, candidates_of<decltype(element)>(p, image, boxes), boxes);
      }
    });
  });
}

}  // namespace fusedet::nms
