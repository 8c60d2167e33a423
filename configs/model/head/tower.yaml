_target_: fusedet.models.ConvHead
depth: 2 # convolutions before the predictor
