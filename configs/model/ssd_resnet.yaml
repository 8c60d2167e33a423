# MLPerf's SSD layout on a ResNet-18. The other detectors start from this file.
defaults:
  - backbone: resnet18
  - neck: extra_layers
  - head: conv
  - loss: multibox
  - coder: null # the loss's own, here and below
  - assigner: null
  - postprocess: nms
  - optional recipe: ssd_resnet # recipe/DATA_ssd_resnet.yaml
  - _self_

name: ssd_resnet
task: detect
pretrained: true # true, false, a hub name or a file
partial_weights: false # true takes what fits of weights that fit only in part
# The run fills in what is null from the weights' source, and the checkpoint keeps it.
weights: { source: null, licence: null, mean: null, std: null, parts: null }
predictor_gain: 0.1 # a small start leaves less noise to unlearn

anchors:
  scales: [21, 45, 99, 153, 207, 261, 315] # in pixels at reference_size
  ratios: [[2], [2, 3], [2, 3], [2, 3], [2], [2]]
  first_stride: 8 # of the first scale and ratios. It doubles with each.
  reference_size: 300
  one_per_cell: false
  fit: false # fit the shapes to the training boxes

postprocess:
  score_threshold: 0.01
  candidates_per_class: 400
  nms_iou: 0.5
  max_detections: 200
