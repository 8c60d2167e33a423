# Without the fourth stage, and with the third at stride 1, so that it ends at stride 8.
_target_: fusedet.models.ResNet
imagenet_weights: timm/resnet34.tv_in1k@1b7b21cca82ff974d341713f777bf740c2db38c4
frozen_stages: 0
frozen_norms: false
stem_width: 64
stages:
  - { block: basic, width: 64, depth: 3, stride: 1, dilation: 1 }
  - { block: basic, width: 128, depth: 4, stride: 2, dilation: 1 }
  - { block: basic, width: 256, depth: 6, stride: 1, dilation: 1 }
