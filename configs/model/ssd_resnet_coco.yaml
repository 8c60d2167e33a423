# torchvision's RetinaNet-R50 v2, with its COCO weights. ckpt=ssd_resnet_coco runs it as it is.
# Prediction reads this file without Hydra, so it inherits from no other entry.
defaults:
  - backbone: resnet50_retinanet
  - neck: retina
  - head: retina
  - loss: task_aligned
  - coder: null
  - assigner: null
  - postprocess: nms
  - optional recipe: ssd_resnet_coco
  - _self_

name: ssd_resnet_coco
task: detect
pretrained: true # or torchvision's file
partial_weights: false
weights: { source: null, licence: null, mean: null, std: null, parts: null }
predictor_gain: 0.1

anchors:
  layout: retinanet
  scales: [32, 64, 128, 256, 512, 1024, 2048]
  ratios: [[2], [2], [2], [2], [2], [2]]
  first_stride: 8
  one_per_cell: false
  fit: false

postprocess:
  score_threshold: 0.05
  candidates_per_class: 1000
  nms_iou: 0.5
  max_detections: 300
