defaults:
  - ssd_resnet
  - override backbone: resnet_dw
  - override head: separable
