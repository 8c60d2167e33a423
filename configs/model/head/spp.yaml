_target_: fusedet.models.SPPHead
pyramid_height: 3
pooling_type: max # max or avg
hidden: 64
