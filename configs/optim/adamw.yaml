name: adamw
lr: 1.0e-3 # at reference_batch_size
reference_batch_size: 8
lr_scaling: sqrt # how the rate follows the batch size: sqrt, linear or none
backbone_lr_factor: 1.0 # the pretrained weights' share of the rate
momentum: 0.9 # AdamW's first beta
muon: false # under AdamW, Muon trains the convolutions that start at random
weight_decay: 0.05
decay_norms_and_biases: false
warmup_steps: 50
schedule: cosine # cosine or step
milestones: [0.67, 0.89] # for step: the shares of the run at which the rate falls tenfold
ema: null # the decay of a weight average, such as 0.999, which is then what gets scored
