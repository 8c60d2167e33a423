#include "kernels/nms.h"

#include "bindings/problem.h"

namespace fusedet::nms {
namespace {

Rows rows_of(const Call& call, const char* name, const Tensor& tensor, const Sizes& sizes,
             ScalarType type) {
  return {call.rows(name, tensor, sizes, type), tensor.stride(0), tensor.stride(1)};
}

std::tuple<Tensor, Tensor, Tensor> detect_op(const Tensor& logits, const Tensor& boxes,
                                             const OptionalTensor& anchors, int64_t activation,
                                             int64_t height, int64_t width, double score_threshold,
                                             int64_t candidates_per_class, double nms_iou,
                                             int64_t max_detections, bool across_classes) {
  const Call call(logits);
  const Context context = call.context();
  STD_TORCH_CHECK(0 <= activation && activation <= int(Activation::kSoftmax),
                  "fusedet: activation must be 0, 1 or 2");
  STD_TORCH_CHECK(candidates_per_class > 0 && max_detections > 0,
                  "fusedet: candidates_per_class and max_detections must be positive");
  Params p;
  p.activation = Activation(activation);
  STD_TORCH_CHECK(logits.dim() == 3 && logits.size(2) > p.first_class(),
                  "fusedet: logits must have rank 3, and at least one class");
  const int64_t batch = logits.size(0), count = logits.size(1);
  const int64_t classes = logits.size(2) - p.first_class();
  STD_TORCH_CHECK(std::max(batch, count) <= kMaxCount / classes,
                  "fusedet: too many images, anchors or classes");
  p.batch = batch;
  p.anchor_count = int(count);
  p.classes = int(classes);
  p.logits = rows_of(call, "logits", logits, sizes_of(logits), call.element_type());
  p.boxes = rows_of(call, "boxes", boxes, {batch, count, kOffsets},
                    anchors ? call.element_type() : ScalarType::Float);
  p.anchors =
      static_cast<const float*>(call.table("anchors", anchors, {count, 4}, ScalarType::Float));
  p.height = float(height);
  p.width = float(width);
  p.score_threshold = float(std::max(score_threshold, 0.0));
  p.nms_iou = float(nms_iou);
  p.across_classes = across_classes;
  p.per_class = int(std::min(candidates_per_class, count));
  p.detections = int(std::min(max_detections, classes * p.per_class));
  const Tensor kept_boxes = call.allocate({batch, p.detections, 4}, ScalarType::Float);
  const Tensor kept_scores = call.allocate({batch, p.detections}, ScalarType::Float);
  const Tensor kept_labels = call.allocate({batch, p.detections}, ScalarType::Long);
  if (kept_scores.numel() > 0) {
    p.kept_boxes = static_cast<Box*>(kept_boxes.data_ptr());
    p.kept_scores = static_cast<float*>(kept_scores.data_ptr());
    p.kept_labels = static_cast<int64_t*>(kept_labels.data_ptr());
    const Tensor workspace = call.allocate({workspace_bytes(p)}, ScalarType::Byte);
    detect(context, p, memory_of(workspace));
  }
  return {kept_boxes, kept_scores, kept_labels};
}

}  // namespace

FUSEDET_BIND(library) { library.impl("batched_nms", TORCH_BOX(&detect_op)); }

}  // namespace fusedet::nms
