# Without the fourth stage, and with the third at stride 1, so that it ends at stride 8.
_target_: fusedet.models.ResNet
imagenet_weights: timm/resnet50.a1_in1k@767268603ca0cb0bfe326fa87277f19c419566ef
frozen_stages: 0
frozen_norms: false
stem_width: 64
stages:
  - { block: bottleneck, width: 256, depth: 3, stride: 1, dilation: 1 }
  - { block: bottleneck, width: 512, depth: 4, stride: 2, dilation: 1 }
  - { block: bottleneck, width: 1024, depth: 6, stride: 1, dilation: 1 }
