# resnet18, with its later 3x3 convolutions factored into depthwise and 1x1 ones.
_target_: fusedet.models.ResNet
imagenet_weights: timm/resnet18.tv_in1k@bbd144b3e5565108aad885f145491d11bc6ce807
frozen_stages: 0
frozen_norms: false
stem_width: 64
stages:
  - { block: basic, width: 64, depth: 2, stride: 1, dilation: 1 }
  - { block: factored, width: 128, depth: 2, stride: 2, dilation: 1, multiplier: 2 }
  - { block: factored, width: 256, depth: 2, stride: 1, dilation: 1, multiplier: 1 }
