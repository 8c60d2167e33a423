# With weights that were trained on ImageNet-12k and then on ImageNet.
_target_: fusedet.models.ConvNeXt
imagenet_weights: timm/convnext_tiny.in12k_ft_in1k@aa096f03029c7f0ec052013f64c819b34f8ad790
frozen_stages: 0
frozen_norms: false
stages:
  - { width: 96, depth: 3 }
  - { width: 192, depth: 3 }
  - { width: 384, depth: 9 }
  - { width: 768, depth: 3 }
