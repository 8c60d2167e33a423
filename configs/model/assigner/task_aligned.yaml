_target_: fusedet.detection.TaskAlignedAssigner
top_k: ${oc.select:model.loss.top_k,10}
score_power: ${oc.select:model.loss.score_power,0.5}
iou_power: ${oc.select:model.loss.iou_power,6.0}
min_side: ${oc.select:model.loss.min_side,0.0}
