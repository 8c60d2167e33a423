# COCO 2017: data.root holds annotations/, train2017/ and val2017/.
defaults:
  - folder
  - _self_

kind: coco
batch_size: 32
