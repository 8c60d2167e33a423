_target_: fusedet.models.ExtraLayers
first_stride: ${auto:8}
max_levels: ${auto:6}
layers:
  - { middle: 256, width: 512, stride: 2, padding: 1 }
  - { middle: 256, width: 512, stride: 2, padding: 1 }
  - { middle: 128, width: 256, stride: 2, padding: 1 }
  - { middle: 128, width: 256, stride: 1, padding: 0 }
  - { middle: 128, width: 256, stride: 1, padding: 0 }
