_target_: fusedet.detection.TaskAlignedLoss
top_k: 10
score_power: 0.5
iou_power: 6.0
min_side: ${auto:0.0} # widens thin boxes for the assignment, to this share of each anchor's side
focal_power: 2.0
box_weight: 2.0
