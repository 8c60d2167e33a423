# torchvision's SSDlite320 on MobileNetV3, with its COCO weights. ckpt=ssdlite_coco runs it as it is.
# Prediction reads this file without Hydra, so it inherits from no other entry.
defaults:
  - backbone: mobilenet_v3_ssdlite
  - neck: ssdlite
  - head: ssdlite
  - loss: multibox
  - coder: null
  - assigner: null
  - postprocess: nms
  - optional recipe: ssdlite_coco
  - _self_

name: ssdlite_coco
task: detect
pretrained: true # or torchvision's file
partial_weights: false
weights: { source: null, licence: null, mean: null, std: null, parts: null }
predictor_gain: 0.1

anchors:
  scales: [64, 112, 160, 208, 256, 304, 320]
  ratios: [[2, 3], [2, 3], [2, 3], [2, 3], [2, 3], [2, 3]]
  first_stride: 16
  reference_size: 320
  one_per_cell: false
  fit: false

postprocess:
  score_threshold: 0.001
  candidates_per_class: 300
  nms_iou: 0.55
  max_detections: 300
