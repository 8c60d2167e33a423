# The smallest: ssd_resnet_plus on MobileNetV2's pretrained depthwise stages, with a narrower neck.
defaults:
  - ssd_resnet_plus
  - _self_
  - override backbone: mobilenet_v2
  - override recipe: ssd_mobile

name: ssd_mobile

neck:
  width: 64
