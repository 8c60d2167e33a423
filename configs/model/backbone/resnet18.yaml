# Without the fourth stage, and with the third at stride 1, so that it ends at stride 8.
_target_: fusedet.models.ResNet
imagenet_weights: timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf
frozen_stages: 0
frozen_norms: false
stem_width: 64
stages:
  - { block: basic, width: 64, depth: 2, stride: 1, dilation: 1 }
  - { block: basic, width: 128, depth: 2, stride: 2, dilation: 1 }
  - { block: basic, width: 256, depth: 2, stride: 1, dilation: 1 }
