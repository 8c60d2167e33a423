_target_: fusedet.detection.DistanceBoxCoder
unit: 0.1 # of the anchor's side
knee: 0.25 # below this share of the anchor's side, a box shrinks exponentially
