_target_: fusedet.detection.MultiBoxLoss
iou_threshold: 0.5
negative_ratio: 3
box_weight: 1.0
