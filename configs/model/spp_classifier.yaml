# Classifies images of any size. Its checkpoint can be a detector's model.pretrained.
defaults:
  - backbone: resnet18_factored
  - _self_

name: spp_classifier
task: classify
pretrained: true # true, false, a hub name or a file
partial_weights: false # true takes what fits of weights that fit only in part
# The run fills in what is null from the weights' source, and the checkpoint keeps it.
weights: { source: null, licence: null, mean: null, std: null }

head:
  _target_: fusedet.models.SPPClassifierHead
  pyramid_height: 3
  pooling_type: max # max or avg
  hidden: 128
