# ResNet-18's stem and first stage, which take its weights, then depthwise stages.
_target_: fusedet.models.ResNet
imagenet_weights: timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf
frozen_stages: 0
frozen_norms: false
stem_width: 64
stages:
  - { block: basic, width: 64, depth: 2, stride: 1, dilation: 1 }
  - { block: depthwise, width: 128, depth: 2, stride: 2, dilation: 1, kernel_size: 3, multiplier: 2 }
  - { block: depthwise, width: 256, depth: 3, stride: 1, dilation: 1, kernel_size: 5, multiplier: 1 }
