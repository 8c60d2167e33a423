# @package _global_
defaults:
  - /recipe/folder_ssd_resnet_plus
  - _self_

optim:
  backbone_lr_factor: 0.05
  muon: false

trainer:
  max_epochs: ${auto:50}
  check_val_every_n_epoch: ${auto:10}
