_target_: fusedet.models.SharedHead
depth: 2 # convolutions before the predictor
