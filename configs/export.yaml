defaults:
  - _self_
  - hydra_settings
  - data: null # data=folder, say, replaces the checkpoint's data
  - model/postprocess: null

ckpt: null
format: onnx # onnx or pt2
precision: float32 # or float16; int8 calibrates an ONNX file on the training images, and scores it
calibration_images: 100 # for int8
nms: true # false gives every anchor's box and scores
any_size: true # false leaves resizing and tiles out, for a runtime that wants one input size
split: null # val, test or train: check on its first images; null generates some
run_dir: null # a new or empty folder; null makes export/ in the model's run, or one under runs/

# ??? stands for the checkpoint's value.
data:
  root: ???
  image_size: ???
  pixel_range: ???
  bands: ???
model:
  postprocess:
    score_threshold: ???
    candidates_per_class: ???
    nms_iou: ???
    max_detections: ???
