// Task-aligned assignment and its losses. detection/task_aligned.py has their references.
//
// Offsets and logits are dense tables of the context's type T, and other reals are Math<T>. Nothing
// is stored for a pair of object and anchor, so memory is linear in both.
#pragma once

#include "kernels/boxes.h"

namespace fusedet::task_aligned {

constexpr int kNoAnchor = -1;
constexpr double kSmallestOverlap = 1e-9, kSmallestGap = 1e-12;
// An object that holds no anchor's centre looks among those that fit it this nearly as the best.
constexpr double kNearlyBest = 0.99;

// Each object picks its best anchors, each anchor goes to one of the objects that picked it, and
// each object then grades the anchors that it has won. Here the logits are Math<T> too.
struct AssignParams {
  Problem problem;
  int classes, top_k;
  double score_power, iou_power;
  double min_side;        // an anchor sees an object's sides as at least this share of its own
  const void* predicted;  // [batch, anchor_count] of Corners
  const void* logits;     // [batch, anchor_count, classes]
  int32_t* picks;         // a workspace of [batch, objects, top_k], ended by kNoAnchor if not full
  Key* claims;            // a workspace of [batch, anchor_count]: the strongest claim, or 0
  int64_t* owners;        // [batch, anchor_count]: an object; 0 for background
  void* quality;          // [batch, anchor_count]; 0 for background
};

struct LossParams {
  Problem problem;
  int classes;
  double focal_power;
  const void* offsets;  // [batch, anchor_count, 4]
  const void* logits;
  const int64_t* owners;
  const void* quality;

  FUSEDET_INLINE int64_t rows() const { return problem.batch * problem.anchor_count; }
};

struct GradParams {
  LossParams loss;
  const void* dsums;  // [2]: the gradients of the sums of all box losses and all class losses
  void* doffsets;
  void* dlogits;
};

void assign(Context context, const AssignParams& p);
// `results` is [2, batch, anchor_count]: each anchor's box loss, and then its class loss.
void losses(Context context, const LossParams& p, void* results);
void grad(Context context, const GradParams& p);

// The arithmetic, the same on every device.

// One object as the assignment sees it.
template <typename M>
struct Object {
  const AssignParams& p;
  int64_t first_row, label;
  int index;
  Corners<M> box;
  int32_t* picks;

  // `place` counts through the batch's objects.
  FUSEDET_INLINE Object(const AssignParams& params, int64_t place)
      : p(params),
        first_row(place / p.problem.objects * p.problem.anchor_count),
        label(p.problem.labels[place]),
        index(int(place % p.problem.objects)),
        box(p.problem.boxes[place].template as<M>()),
        picks(p.picks + place * p.top_k) {}

  FUSEDET_INLINE bool is_real() const { return label != kPaddingLabel; }

  FUSEDET_INLINE bool holds(int anchor) const {
    const float* own = p.problem.anchor(anchor);
    return spans(box.x0, box.x1, own[0], own[2]) && spans(box.y0, box.y1, own[1], own[3]);
  }

  FUSEDET_INLINE bool spans(M low, M high, M centre, M side) const {
    return ((centre > low) & (centre < high)) |
           (std::fabs(low + high - 2 * centre) < M(p.min_side) * side);
  }

  FUSEDET_INLINE M overlap(int anchor) const {
    return iou(box, static_cast<const Corners<M>*>(p.predicted)[first_row + anchor]);
  }

  // The logarithm of score^score_power * IoU^iou_power. A label out of range makes it NaN.
  FUSEDET_INLINE M alignment(int anchor) const {
    if (label < 0 || label >= p.classes) return M(NAN);
    const M logit = static_cast<const M*>(p.logits)[(first_row + anchor) * p.classes + label];
    const M log_score = smaller(M(0), logit) - std::log1p(std::exp(-std::fabs(logit)));
    return M(p.score_power) * log_score +
           M(p.iou_power) * std::log(larger(M(kSmallestOverlap), overlap(anchor)));
  }

  // It is 0 for an anchor whose centre lies outside.
  FUSEDET_INLINE Key alignment_key(int anchor) const {
    return holds(anchor) ? rank_key(float(alignment(anchor)), anchor) : 0;
  }

  FUSEDET_INLINE M fit(int anchor) const {
    return iou(box, corners_of<M>(p.problem.anchor(anchor)));
  }

  // The nearest anchor has the highest.
  FUSEDET_INLINE Key nearness_key(int anchor) const {
    const float* centre = p.problem.anchor(anchor);
    const M distance =
        std::fabs((box.x0 + box.x1) / 2 - centre[0]) + std::fabs((box.y0 + box.y1) / 2 - centre[1]);
    return rank_key(-float(distance), anchor);
  }

  FUSEDET_INLINE Key claim(int anchor) const { return rank_key(float(overlap(anchor)), index); }

  template <typename Body>
  FUSEDET_INLINE void for_each_pick(const Body& body) const {
    for (int k = 0; is_real() && k < p.top_k && picks[k] != kNoAnchor; ++k) body(picks[k]);
  }

  // The best anchor that it has won learns the best IoU, and the others less, by their alignment.
  FUSEDET_INLINE void grade() const {
    M best_alignment = M(-INFINITY), best_overlap = 0;
    for_each_pick([&](int anchor) {
      if (index_of(p.claims[first_row + anchor]) != index) return;
      best_alignment = larger(alignment(anchor), best_alignment);
      best_overlap = larger(overlap(anchor), best_overlap);
    });
    for_each_pick([&](int anchor) {
      if (index_of(p.claims[first_row + anchor]) != index) return;
      p.owners[first_row + anchor] = index;
      static_cast<M*>(p.quality)[first_row + anchor] =
          std::exp(alignment(anchor) - best_alignment) * best_overlap;
    });
  }
};

// What one anchor has to predict. An owner or a label that is out of range makes the quality NaN.
template <typename M>
struct Target {
  Corners<M> box = {};
  const float* anchor;
  int label = 0;
  M quality = M(NAN);

  FUSEDET_INLINE Target(const LossParams& p, int64_t row)
      : anchor(p.problem.anchor(int(row % p.problem.anchor_count))) {
    const int64_t object = p.owners[row];
    if (object < 0 || object >= p.problem.objects) return;
    const int64_t place = row / p.problem.anchor_count * p.problem.objects + object;
    if (p.problem.labels[place] >= p.classes) return;
    box = p.problem.boxes[place].template as<M>();
    label = int(larger<int64_t>(p.problem.labels[place], 0));
    quality = static_cast<const M*>(p.quality)[row];
  }
};

// A predicted and a true box along one axis.
template <typename M>
struct Span {
  M low, high, true_low, true_high;
  M dcentre, dside;  // by their offsets

  FUSEDET_INLINE Span(M shift, M growth, M anchor_centre, M anchor_side, M from, M to)
      : true_low(from), true_high(to), dcentre(M(kCentreVariance) * anchor_side) {
    const M centre = anchor_centre + shift * M(kCentreVariance) * anchor_side;
    const M log_growth = growth * M(kSizeVariance);
    const M side = anchor_side * std::exp(smaller(M(kMaxLogGrowth), log_growth));
    low = centre - side / 2;
    high = centre + side / 2;
    dside = log_growth <= M(kMaxLogGrowth) ? side * M(kSizeVariance) : M(0);
  }

  FUSEDET_INLINE M side() const { return high - low; }
  FUSEDET_INLINE M reach() const { return smaller(true_high, high) - larger(true_low, low); }
  FUSEDET_INLINE M shared() const { return larger(M(0), reach()); }
  FUSEDET_INLINE M hull() const { return larger(true_high, high) - smaller(true_low, low); }

  // The gradients of its two offsets, given those of side(), shared() and hull().
  FUSEDET_INLINE void backward(M by_side, M by_shared, M by_hull, M& shift, M& growth) const {
    if (reach() < 0) by_shared = 0;
    // An edge inside the true box moves the shared part, and one outside moves the hull. As in
    // PyTorch's minimum and maximum, a tie gives each a half.
    const auto by_edge = [&](M outward) {
      return by_side + (outward < 0   ? by_shared
                        : outward > 0 ? by_hull
                                      : (by_shared + by_hull) / 2);
    };
    const M upward = by_edge(high - true_high), downward = by_edge(true_low - low);
    shift = (upward - downward) * dcentre;
    growth = (upward + downward) / 2 * dside;
  }
};

// quality * (1 - GIoU) of the box that an anchor's four offsets give.
template <typename M>
struct BoxLoss {
  Span<M> x, y;
  M quality, shared, joint, hull;

  template <typename Offset>
  FUSEDET_INLINE BoxLoss(const Target<M>& target, const Offset& offset)
      : x(offset(0), offset(2), target.anchor[0], target.anchor[2], target.box.x0, target.box.x1),
        y(offset(1), offset(3), target.anchor[1], target.anchor[3], target.box.y0, target.box.y1),
        quality(target.quality),
        shared(x.shared() * y.shared()),
        joint(larger(M(kTiny), x.side() * y.side() + area(target.box) - shared)),
        hull(larger(M(kTiny), x.hull() * y.hull())) {}

  FUSEDET_INLINE M value() const { return (1 - (shared / joint - 1 + joint / hull)) * quality; }

  FUSEDET_INLINE void backward(M upstream, M (&doffsets)[kOffsets]) const {
    const M by_giou = -upstream * quality;
    const M by_joint = joint <= M(kTiny) ? M(0) : by_giou * (1 / hull - shared / joint / joint);
    const M by_hull = hull <= M(kTiny) ? M(0) : -by_giou * joint / hull / hull;
    const M by_shared = by_giou / joint - by_joint;
    x.backward(by_joint * y.side(), by_shared * y.shared(), by_hull * y.hull(), doffsets[0],
               doffsets[2]);
    y.backward(by_joint * x.side(), by_shared * x.shared(), by_hull * x.hull(), doffsets[1],
               doffsets[3]);
  }
};

// The quality focal loss of one logit: cross-entropy * |score - wanted|^power.
template <typename M>
struct FocalLoss {
  M value, slope;

  FUSEDET_INLINE FocalLoss(M logit, M wanted, M power) {
    const M decay = std::exp(-std::fabs(logit)), likelier = 1 / (1 + decay);
    const M error = (logit < 0 ? decay * likelier : likelier) - wanted;
    const M entropy = larger(M(0), logit) - wanted * logit + std::log1p(decay);
    const M gap = larger(M(kSmallestGap), std::fabs(error));
    const M weight = power == 2 ? gap * gap : std::pow(gap, power);
    const M dweight = gap > M(kSmallestGap) ? power * weight / error : M(0);
    value = entropy * weight;
    slope = error * weight + entropy * dweight * (decay * likelier * likelier);
  }
};

}  // namespace fusedet::task_aligned
