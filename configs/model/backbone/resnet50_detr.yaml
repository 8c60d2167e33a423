# All four stages, with the weights that DETR learned on COCO's boxes.
_target_: fusedet.models.ResNet
imagenet_weights: facebook/detr-resnet-50@1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b
frozen_stages: 0
frozen_norms: ${auto:true} # as they were in that training
stem_width: 64
stages:
  - { block: bottleneck, width: 256, depth: 3, stride: 1, dilation: 1 }
  - { block: bottleneck, width: 512, depth: 4, stride: 2, dilation: 1 }
  - { block: bottleneck, width: 1024, depth: 6, stride: 2, dilation: 1 }
  - { block: bottleneck, width: 2048, depth: 3, stride: 2, dilation: 1 }
