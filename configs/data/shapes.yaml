# @package _global_
# Generated discs, squares and triangles: a first run that needs no download.
defaults:
  - /data/folder@data
  - _self_

data:
  kind: shapes
  shapes: { train: 480, val: 96, test: 96, seed: 0 }
  image_size: ${auto:128}
  augment: # light, since a few hundred steps cannot overfit
    crop: 0.2
    min_crop_side: 0.6
    zoom_out: 0.0
    contrast: 0.1
    saturation: 0.1

model:
  pretrained: false

optim:
  lr: 3.0e-3 # for training from scratch

trainer:
  max_epochs: 6
