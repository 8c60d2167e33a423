# @package _global_
# Classic SSD trains as ssd_resnet_plus does, with anchors that are fitted to the data.
defaults:
  - /recipe/folder_ssd_resnet_plus
  - _self_

data:
  augment:
    patch: ${auto:0.67} # 288 px, the least that all six levels take
    plain_share: 0.05

model:
  anchors:
    fit: ${auto:true} # A fine-tuned detector keeps its own.

optim:
  backbone_lr_factor: 0.4 # timm's a1 weights are large.

trainer:
  max_epochs: ${auto:36}
  check_val_every_n_epoch: ${auto:6}
