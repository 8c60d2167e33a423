_target_: fusedet.models.PathAggregation
width: 96
first_stride: ${auto:8}
max_levels: ${auto:3}
pools: 0 # the windows of a pooling pyramid on the coarsest map
separable: false # depthwise and 1x1 convolutions in place of 3x3 ones
