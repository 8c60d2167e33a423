// From a head's outputs to each image's detections. detection/postprocess.py has the reference.
//
// An image's candidates are visited from the best down, whatever their class. Greedy NMS can then
// stop at the last detection that is wanted, and most candidates are never compared.
#pragma once

#include "kernels/boxes.h"

namespace fusedet::nms {

// What turns logits into scores. Under kSoftmax, logit 0 is the background's.
enum class Activation { kNone, kSigmoid, kSoftmax };

// A table [batch, anchor_count, columns] that may be a slice of a wider one.
struct Rows {
  const void* data;
  int64_t image_stride, anchor_stride;

  template <typename T>
  FUSEDET_INLINE const T* row(int64_t image, int anchor) const {
    return static_cast<const T*>(data) + image * image_stride + anchor * anchor_stride;
  }
};

struct Params {
  int64_t batch;
  int anchor_count, classes;
  Rows logits;           // of the context's type
  Rows boxes;            // SSD's offsets of that type or, without anchors, float corners
  const float* anchors;  // [anchor_count, 4]: centre and size
  Activation activation;
  float height, width;
  float score_threshold;  // at least 0
  float nms_iou;
  bool across_classes;
  int per_class, detections;  // the caps: at least 1, and no more than there can be
  Box* kept_boxes;            // [batch, detections], as are the next two
  float* kept_scores;
  int64_t* kept_labels;

  FUSEDET_INLINE int first_class() const { return activation == Activation::kSoftmax; }
};

int64_t workspace_bytes(const Params& p);
void detect(Context context, const Params& p, void* workspace);

// The arithmetic, the same on every device.

// An anchor's box, clipped to the image. `to_float` reads a T. A NaN stays.
template <typename T, typename ToFloat>
FUSEDET_INLINE Box clipped_box(const Params& p, int64_t image, int anchor,
                               const ToFloat& to_float) {
  float edges[kOffsets];
  for (int axis = 0; axis < 2; ++axis) {
    float low, high;
    if (p.anchors) {
      const T* offsets = p.boxes.row<T>(image, anchor) + axis;
      const float* own = p.anchors + kOffsets * int64_t(anchor) + axis;
      const float shift = to_float(offsets) * float(kCentreVariance);
      const float growth = to_float(offsets + 2) * float(kSizeVariance);
      const float centre = own[0] + rounded_product(shift, own[2]);
      const float side = own[2] * std::exp(smaller(float(kMaxLogGrowth), growth));
      low = centre - side / 2;
      high = centre + side / 2;
    } else {
      low = p.boxes.row<float>(image, anchor)[axis];
      high = p.boxes.row<float>(image, anchor)[axis + 2];
    }
    const float limit = axis == 0 ? p.width : p.height;
    edges[axis] = smaller(limit, larger(0.0f, low));
    edges[axis + 2] = smaller(limit, larger(0.0f, high));
  }
  return {edges[0], edges[1], edges[2], edges[3]};
}

FUSEDET_INLINE bool is_visible(const Box& box) { return box.x1 > box.x0 && box.y1 > box.y0; }

// Unlike iou(), and like torchvision's NMS, it has no floor under the union.
FUSEDET_INLINE bool overlaps(const Box& a, const Box& b, float nms_iou) {
  const float shared = intersection(a, b);
  return shared > 0 && shared / (area(a) + area(b) - shared) > nms_iou;
}

// One class at one anchor, with a score that is positive or NaN. As in the reference, a NaN takes
// the place of a class's candidate, but is never detected.
struct Candidate {
  float score;
  int label, anchor;

  // Of equal scores the lower class comes first, and then the lower anchor.
  FUSEDET_INLINE Key key(const Params& p) const {
    return rank_key(score, label * p.anchor_count + anchor);
  }

  static FUSEDET_INLINE Candidate of(const Params& p, Key key) {
    const uint32_t bits = uint32_t(key >> 32) & INT32_MAX;
    float score;
    memcpy(&score, &bits, sizeof(score));
    return {score, index_of(key) / p.anchor_count, index_of(key) % p.anchor_count};
  }
};

FUSEDET_INLINE void store_row(const Params& p, int64_t image, int row, const Box& box, float score,
                              int64_t label) {
  const int64_t place = image * p.detections + row;
  p.kept_boxes[place] = box;
  p.kept_scores[place] = score;
  p.kept_labels[place] = label;
}

}  // namespace fusedet::nms
