_target_: fusedet.models.ConvHead
depth: 0 # convolutions before the predictor
