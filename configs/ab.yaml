defaults:
  - _self_
  - hydra_settings
  - model: ssd_resnet
  - optim: adamw
  - trainer: default
  - data: shapes
  - optional recipe: ${data}_${oc.select:model/recipe,none}
  - experiment: null

ckpt: null # compare this model, on its own data, and score it on both backends
split: val # what ckpt is scored on
classes: null # predict this many classes instead of the data's
rounds: null # of timing; null takes 5 to 30, as many as fit in half a minute
cuda_graph: true # on a GPU, capture every column as a CUDA graph
runtimes: true # on a CPU, time inference on ONNX Runtime and OpenVINO too, where installed
seed: 0
follow_data: false # as in train.yaml
run_dir: null # a new or empty folder; null makes a dated one under runs/

# On request:
compile: false # torch.compile of the reference, which takes minutes to start
torchvision: false # torchvision's SSD loss as a column, and its augmentation
operators: false # each of the model's operators, with its share of the bandwidth limit
end_to_end: false # images per second of real training, from the files on disk
trainings: false # train on both backends from one seed
seeds: 1 # or from this many, for the paired difference and its interval
