_target_: fusedet.detection.TaskAlignedLoss
top_k: 10
score_power: 0.5
iou_power: 6.0
focal_power: 2.0
box_weight: 2.0
