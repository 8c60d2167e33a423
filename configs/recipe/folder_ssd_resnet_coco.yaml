# @package _global_
# Usual settings for fine-tuning a COCO detector. They have not been tuned.
follow_data: true

data:
  image_size: ${auto:512}
  augment: # whole images and no patches, since the group norms pool over all of the input
    mosaic: ${auto:0.5}
    balance: 0.5
    crop: 0.0
    zoom_out: 0.0
    scale: ${auto:[0.7, 1.5]}
    max_aspect: 1.3
    whole_objects: true
    plain_share: 0.1

model:
  backbone:
    frozen_stages: ${auto:1} # if their weights are pretrained, here and below
    frozen_norms: ${auto:true}
  postprocess:
    score_threshold: 0.01 # as in the other entries

optim:
  lr: 1.0e-3
  backbone_lr_factor: 0.1 # for every part that has COCO's weights
  ema: 0.995

trainer:
  max_epochs: ${auto:24}
  check_val_every_n_epoch: ${auto:4}
