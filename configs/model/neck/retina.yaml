_target_: fusedet.models.RetinaPyramid
width: 256
first_stride: 8
max_levels: 5
