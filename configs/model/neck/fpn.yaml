_target_: fusedet.models.FeaturePyramid
width: 96
first_stride: 8
max_levels: 5
