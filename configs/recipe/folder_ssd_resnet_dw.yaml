# @package _global_
defaults:
  - /recipe/folder_ssd_resnet
