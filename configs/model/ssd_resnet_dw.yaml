defaults:
  - ssd_resnet
  - override backbone: resnet_dw
  - override head: separable
  - override recipe: ssd_resnet_dw

name: ssd_resnet_dw
