_target_: fusedet.models.RetinaHead
depth: 4 # convolutions in each tower
