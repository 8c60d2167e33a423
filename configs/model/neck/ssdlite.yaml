_target_: fusedet.models.SeparableLayers
first_stride: 16
max_levels: 6
layers:
  - { middle: 256, width: 512 }
  - { middle: 128, width: 256 }
  - { middle: 128, width: 256 }
  - { middle: 64, width: 128 }
