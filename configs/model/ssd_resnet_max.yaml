# The most accurate: ssd_resnet_plus on ConvNeXt, a ResNet of depthwise blocks, with a wider neck.
defaults:
  - ssd_resnet_plus
  - _self_
  - override backbone: convnext_tiny
  - override recipe: ssd_resnet_max

name: ssd_resnet_max

neck:
  width: 128
