defaults:
  - ssd_resnet
  - override backbone: resnet50
