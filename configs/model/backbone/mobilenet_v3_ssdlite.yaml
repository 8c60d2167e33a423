# MobileNetV3-Large with its last blocks at half width, and the weights that SSDlite learned on COCO.
_target_: fusedet.models.MobileNetV3
imagenet_weights: SSDLite320_MobileNet_V3_Large_Weights.COCO_V1
frozen_stages: 0
frozen_norms: false
stem_width: 16
blocks:
  - { middle: 16, width: 16 }
  - { middle: 64, width: 24, stride: 2 }
  - { middle: 72, width: 24 }
  - { middle: 72, width: 40, kernel_size: 5, excite: true, stride: 2 }
  - { middle: 120, width: 40, kernel_size: 5, excite: true }
  - { middle: 120, width: 40, kernel_size: 5, excite: true }
  - { middle: 240, width: 80, act: hardswish, stride: 2 }
  - { middle: 200, width: 80, act: hardswish }
  - { middle: 184, width: 80, act: hardswish }
  - { middle: 184, width: 80, act: hardswish }
  - { middle: 480, width: 112, act: hardswish, excite: true }
  - { middle: 672, width: 112, act: hardswish, excite: true }
  - { middle: 672, width: 80, act: hardswish, kernel_size: 5, excite: true, stride: 2 }
  - { middle: 480, width: 80, act: hardswish, kernel_size: 5, excite: true }
  - { middle: 480, width: 80, act: hardswish, kernel_size: 5, excite: true }
