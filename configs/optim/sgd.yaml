defaults:
  - adamw
  - _self_

name: sgd
lr: 2.5e-3
reference_batch_size: 32
lr_scaling: linear
weight_decay: 5.0e-4
warmup_steps: 300
