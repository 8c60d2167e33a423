defaults:
  - _self_
  - hydra_settings
  - data: null # data=folder, say, replaces the checkpoint's data
  - model/postprocess: null

ckpt: null
source: null # an image, a video, a folder, a glob, a camera's number or an address; null takes the split
split: val # val, test or train
score_threshold: null # null is the one that had the best F1 on val
classes: null # [cat,dog] finds only these
nms_iou: null # the overlap above which the weaker of two boxes goes; null is the checkpoint's
every: 1 # take every Nth frame of a video
track: false # give each box of a video an identity, and count the distinct objects
reconnect_seconds: 30 # how long a camera or a stream is tried again after a break
labels: null # yolo, coco, voc or label-studio: also write label files for a labelling tool
draw: true # write the pictures and videos with their boxes
tile: null # true runs on overlapping tiles of large images; null does as training did
tta: false # true also looks at a smaller and a larger view: more accurate, and three times the work
device: auto # auto, cpu, cuda or cuda:N
precision: float32 # bfloat16 or float16 is faster where the device has it
ops: auto # auto, fused or reference
run_dir: null # a new or empty folder; null makes predict/ in the model's run, or one under runs/

# ??? stands for the checkpoint's value.
data:
  root: ???
  image_size: ???
  tile_size: ???
  pixel_range: ???
  bands: ???
  batch_size: ???
model:
  postprocess:
    candidates_per_class: ???
    nms_iou: ???
    max_detections: ???
