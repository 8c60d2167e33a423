# @package _global_
# MLPerf's recipe for SSD300-ResNet34. Give data.root.
defaults:
  - override /model: ssd_resnet34
  - override /optim: sgd
  - override /data: coco
  - override /recipe: none

data:
  augment:
    zoom_out: 0.0

optim:
  decay_norms_and_biases: true
  schedule: step
  milestones: [0.625, 0.78125] # epochs 40 and 50

trainer:
  max_epochs: 64
  gradient_clip_val: null
  check_val_every_n_epoch: ${auto:5}
