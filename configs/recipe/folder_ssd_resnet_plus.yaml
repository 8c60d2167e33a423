# @package _global_
# Tuned on a few hundred images. docs/models.md says how the values marked auto follow the data.
follow_data: true

data:
  image_size: ${auto:448}
  batch_size: ${auto:8}
  augment:
    mosaic: ${auto:0.8}
    balance: 0.5
    crop: 0.0
    zoom_out: 0.0
    patch: ${auto:0.57} # 256 px, for a third of the work
    scale: ${auto:[0.8, 2.0]} # A mosaic then shrinks its tiles by up to a half.
    max_aspect: 1.5
    whole_objects: true
    plain_share: 0.1

model:
  backbone:
    frozen_stages: ${auto:1} # if their weights are pretrained

optim:
  lr: 3.0e-3
  backbone_lr_factor: 0.1
  muon: true
  ema: 0.995

trainer:
  max_epochs: ${auto:60}
  check_val_every_n_epoch: ${auto:5}
