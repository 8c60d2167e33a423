# Classifies images of any size. Its checkpoint can be a detector's model.pretrained.
defaults:
  - backbone: resnet_dw
  - _self_

name: ${hydra:runtime.choices.model}
task: classify
pretrained: true # true, false, a hub name or a file

head:
  _target_: fusedet.models.SPPClassifierHead
  pyramid_height: 3
  pooling_type: max # max or avg
  hidden: 128
