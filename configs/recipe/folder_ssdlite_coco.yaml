# @package _global_
# Usual settings for fine-tuning a COCO detector. They have not been tuned.
# The augmentation is SSD's own, from data/folder.yaml, whose crops enlarge objects to its anchors.
follow_data: true

data:
  image_size: ${auto:320}

model:
  backbone:
    frozen_stages: ${auto:1} # if their weights are pretrained
  postprocess:
    score_threshold: 0.01 # as in the other entries

optim:
  lr: 2.0e-3
  backbone_lr_factor: 0.5 # for every part that has COCO's weights
  ema: 0.995

trainer:
  max_epochs: ${auto:60}
  check_val_every_n_epoch: ${auto:5}
