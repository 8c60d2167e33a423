# extra_layers, with half the work in its first two layers.
defaults:
  - extra_layers
  - _self_

layers:
  - { middle: 128, width: 512, stride: 2, padding: 1 }
  - { middle: 128, width: 512, stride: 2, padding: 1 }
  - { middle: 128, width: 256, stride: 2, padding: 1 }
  - { middle: 128, width: 256, stride: 1, padding: 0 }
  - { middle: 128, width: 256, stride: 1, padding: 0 }
