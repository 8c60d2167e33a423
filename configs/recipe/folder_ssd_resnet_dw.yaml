# @package _global_
defaults:
  - /recipe/folder_ssd_resnet
  - _self_

optim:
  backbone_lr_factor: 0.2
