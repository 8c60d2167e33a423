defaults:
  - _self_
  - hydra_settings
  - data: null # data=folder, say, replaces the checkpoint's data
  - model/postprocess: null

ckpt: null
pictures: 96 # how many of the likeliest findings are drawn
tile: null # true runs on overlapping tiles of large images; null does as training did
device: auto # auto, cpu, cuda or cuda:N
ops: auto # auto, fused or reference
run_dir: null # a new or empty folder; null makes audit/ in the model's run, or one under runs/

# ??? stands for the checkpoint's value.
data:
  root: ???
  image_size: ???
  tile_size: ???
  pixel_range: ???
  bands: ???
model:
  postprocess:
    candidates_per_class: ???
    nms_iou: ???
    max_detections: ???
