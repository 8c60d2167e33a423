#include "kernels/task_aligned.h"

#include "bindings/problem.h"

namespace fusedet::task_aligned {
namespace {

int classes_of(const Tensor& logits) {
  STD_TORCH_CHECK(logits.dim() == 3 && 0 < logits.size(2) && logits.size(2) <= kMaxCount,
                  "fusedet: logits must have rank 3, and at least one class");
  return int(logits.size(2));
}

std::tuple<Tensor, Tensor> assign_op(const Tensor& logits, const Tensor& predicted,
                                     const Tensor& anchors, const Tensor& boxes,
                                     const Tensor& labels, int64_t top_k, double score_power,
                                     double iou_power, double min_side) {
  const Call call(logits);
  const Problem problem = problem_of(call, boxes, labels, anchors);
  const int64_t batch = problem.batch, count = problem.anchor_count;
  const int classes = classes_of(logits);
  STD_TORCH_CHECK(top_k > 0, "fusedet: top_k must be positive");
  top_k = std::min(top_k, count);
  const void* corners = call.table("predicted", predicted, {batch, count, 4}, call.math_type());
  const void* scores = call.table("logits", logits, {batch, count, classes}, call.math_type());
  const Tensor picks = call.allocate({batch, problem.objects, top_k}, ScalarType::Int);
  const Tensor claims = call.allocate({batch, count}, ScalarType::Long);
  const Tensor owners = call.allocate({batch, count}, ScalarType::Long);
  const Tensor quality = call.allocate({batch, count}, call.math_type());
  if (owners.numel() > 0) {
    assign(call.context(),
           {problem, classes, int(top_k), score_power, iou_power, min_side, corners, scores,
            static_cast<int32_t*>(memory_of(picks)), static_cast<Key*>(claims.data_ptr()),
            static_cast<int64_t*>(owners.data_ptr()), quality.data_ptr()});
  }
  return {owners, quality};
}

LossParams loss_params(const Call& call, const Tensor& logits, const Tensor& offsets,
                       const Problem& problem, const Tensor& owners, const Tensor& quality,
                       double focal_power) {
  const int64_t batch = problem.batch, count = problem.anchor_count;
  const int classes = classes_of(logits);
  return {
      problem,
      classes,
      focal_power,
      call.table("offsets", offsets, {batch, count, kOffsets}, call.element_type()),
      call.table("logits", logits, {batch, count, classes}, call.element_type()),
      static_cast<const int64_t*>(call.table("owners", owners, {batch, count}, ScalarType::Long)),
      call.table("quality", quality, {batch, count}, call.math_type())};
}

Tensor losses_op(const Tensor& logits, const Tensor& offsets, const Tensor& anchors,
                 const Tensor& boxes, const Tensor& labels, const Tensor& owners,
                 const Tensor& quality, double focal_power) {
  const Call call(logits);
  const Problem problem = problem_of(call, boxes, labels, anchors);
  const LossParams p = loss_params(call, logits, offsets, problem, owners, quality, focal_power);
  const Tensor results = call.allocate({2, problem.batch, problem.anchor_count}, call.math_type());
  if (results.numel() > 0) losses(call.context(), p, results.data_ptr());
  return results;
}

std::tuple<Tensor, Tensor> grad_op(const Tensor& logits, const Tensor& offsets,
                                   const Tensor& anchors, const Tensor& boxes, const Tensor& labels,
                                   const Tensor& owners, const Tensor& quality, double focal_power,
                                   const Tensor& dsums) {
  const Call call(logits);
  const Problem problem = problem_of(call, boxes, labels, anchors);
  const LossParams p = loss_params(call, logits, offsets, problem, owners, quality, focal_power);
  const void* upstream = call.table("dsums", dsums, {2}, call.math_type());
  const Tensor dlogits = call.allocate(sizes_of(logits), call.element_type());
  const Tensor doffsets = call.allocate(sizes_of(offsets), call.element_type());
  if (p.rows() > 0) grad(call.context(), {p, upstream, doffsets.data_ptr(), dlogits.data_ptr()});
  return {dlogits, doffsets};
}

}  // namespace

FUSEDET_BIND(library) {
  library.impl("task_aligned_assign", TORCH_BOX(&assign_op));
  library.impl("task_aligned_losses", TORCH_BOX(&losses_op));
  library.impl("task_aligned_grad", TORCH_BOX(&grad_op));
}

}  // namespace fusedet::task_aligned
