defaults:
  - _self_
  - hydra_settings
  - data: null # data=folder, say, replaces the checkpoint's data
  - model/postprocess: null

ckpt: null # a run's folder or a model's file, or two to compare as [A,B]
split: val # val, test or train
score_threshold: null # for precision, recall and the mistakes, not for mAP; null is the one chosen on val
tile: null # true runs on overlapping tiles of large images; null does as training did
tta: false # true also looks at a smaller and a larger view: more accurate, and three times the work
voc07: false # also report VOC07's 11-point AP
max_dets: null # the detections of a class in an image that count; null is 100, or more for dense data
ops: auto # auto, fused or reference
run_dir: null # a new or empty folder; null makes eval/ in the model's run, or one under runs/

# In place of ckpt: score a COCO results file against a COCO label file.
predictions: null
annotations: null

# ??? stands for the checkpoint's value.
data:
  root: ???
  image_size: ???
  tile_size: ???
  pixel_range: ???
  bands: ???
  batch_size: ???
  workers: ???
model:
  postprocess:
    score_threshold: ???
    candidates_per_class: ???
    nms_iou: ???
    max_detections: ???

trainer:
  accelerator: auto
  devices: 1
  precision: auto
  limit_val_batches: 1.0
  enable_progress_bar: true
