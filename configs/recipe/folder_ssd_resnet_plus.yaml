# @package _global_
# Tuned on a few hundred images: docs/results.md says what was tried.
data:
  image_size: &image_size 448
  augment:
    mosaic: &mosaic 0.8
    balance: 0.5
    crop: 0.0
    zoom_out: 0.0
    patch: &patch 0.57 # 256 px, for a third of the work
    scale: &scale [0.8, 2.0] # A mosaic then shrinks its tiles by up to a half.
    max_aspect: 1.5
    whole_objects: true
    plain_share: 0.1

model:
  backbone:
    frozen_stages: 1

optim:
  lr: 3.0e-3
  backbone_lr_factor: 0.1
  muon: true
  ema: 0.995

trainer:
  max_epochs: &max_epochs 60
  check_val_every_n_epoch: 5

# These are chosen from the data, unless they have been changed from the values here.
follow_data:
  image_size: *image_size
  patch: *patch
  mosaic: *mosaic
  scale: *scale
  flip: 0.5
  hue: 0.05
  first_stride: 8
  max_levels: 3
  min_side: 0.0
  max_epochs: *max_epochs
