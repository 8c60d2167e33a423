# All four stages, with the weights that torchvision's RetinaNet learned on COCO's boxes.
_target_: fusedet.models.ResNet
imagenet_weights: RetinaNet_ResNet50_FPN_V2_Weights.COCO_V1
frozen_stages: 0
frozen_norms: false
stem_width: 64
stages:
  - { block: bottleneck, width: 256, depth: 3, stride: 1, dilation: 1 }
  - { block: bottleneck, width: 512, depth: 4, stride: 2, dilation: 1 }
  - { block: bottleneck, width: 1024, depth: 6, stride: 2, dilation: 1 }
  - { block: bottleneck, width: 2048, depth: 3, stride: 2, dilation: 1 }
