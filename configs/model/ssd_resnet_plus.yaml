# The modern recipe: a whole ResNet-18, a two-way neck, a shared head, and one point per cell.
defaults:
  - ssd_resnet
  - _self_
  - override backbone: resnet18_full
  - override neck: pan
  - override head: shared
  - override loss: task_aligned
  - override recipe: ssd_resnet_plus

name: ssd_resnet_plus

neck:
  max_levels: ${auto:3}

anchors:
  one_per_cell: true
  scales: [32, 64, 128, 192, 256, 288, 320]
