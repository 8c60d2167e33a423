defaults:
  - ssd_resnet
  - override head: spp
