# @package _global_
# Generated discs, squares and triangles: a first run that needs no download.
defaults:
  - /data/folder@data
  - _self_

data:
  kind: shapes
  shapes: { train: 480, val: 96, test: 96, seed: 0 }
  image_size: 128
  augment:
    crop: 0.5
    min_crop_side: 0.6
    zoom_out: 0.0

model:
  pretrained: false

trainer:
  max_epochs: 6
