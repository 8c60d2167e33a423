_target_: fusedet.detection.DistanceBoxCoder
unit: 0.1 # of the anchor's side
log_sides: true # false takes the edges as they are, which cannot learn thin boxes
