# Pascal VOC 07+12: data.root is VOCdevkit, or the folder that holds it.
defaults:
  - folder
  - _self_

kind: voc
batch_size: 32
augment:
  zoom_out: 0.5
  max_zoom_out: 4.0
