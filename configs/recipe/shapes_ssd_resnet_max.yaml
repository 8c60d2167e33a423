# @package _global_
defaults:
  - /recipe/shapes_ssd_resnet_plus
