# ssd_resnet, with depthwise stages that are derived from its pretrained ones.
defaults:
  - ssd_resnet
  - override backbone: resnet18_factored
  - override neck: slim_layers
  - override head: separable
  - override recipe: ssd_resnet_dw

name: ssd_resnet_dw
