_target_: fusedet.models.MobileNet
imagenet_weights: timm/mobilenetv2_100.ra_in1k@5afa12513b048c79b9147a5d210e9bdc50035481
frozen_stages: 0
frozen_norms: false
stem_width: 32
stages:
  - { block: inverted, width: 16, depth: 1, stride: 1, expansion: 1 }
  - { block: inverted, width: 24, depth: 2, stride: 2, expansion: 6 }
  - { block: inverted, width: 32, depth: 3, stride: 2, expansion: 6 }
  - { block: inverted, width: 64, depth: 4, stride: 2, expansion: 6 }
  - { block: inverted, width: 96, depth: 3, stride: 1, expansion: 6 }
  - { block: inverted, width: 160, depth: 3, stride: 2, expansion: 6 }
  - { block: inverted, width: 320, depth: 1, stride: 1, expansion: 6 }
