_target_: fusedet.models.FeaturePyramid
width: 96
first_stride: ${auto:8}
max_levels: 5
