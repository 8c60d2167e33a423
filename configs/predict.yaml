defaults:
  - _self_
  - hydra_settings
  - data: null # data=folder, say, replaces the checkpoint's data
  - model/postprocess: null

ckpt: null
source: null # an image or a folder of them; null takes the split of the checkpoint's data
split: val # val, test or train
score_threshold: 0.25 # eval suggests one
draw: true # write the pictures with their boxes
device: auto # auto, cpu, cuda or cuda:N
ops: auto # auto, fused or reference
run_dir: null # a new or empty folder; null makes predict/ in the model's run, or one under runs/

# ??? stands for the checkpoint's value.
data:
  root: ???
  image_size: ???
  batch_size: ???
model:
  postprocess:
    candidates_per_class: ???
    nms_iou: ???
    max_detections: ???
