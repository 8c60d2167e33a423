# Later entries override earlier ones: the model's recipe for the data, then an experiment.
defaults:
  - _self_
  - hydra_settings
  - model: ssd_resnet
  - optim: adamw
  - trainer: default
  - data: shapes
  - optional recipe: ${data}_${oc.select:model/recipe,none}
  - experiment: null
  - logger: null
  - search: null
  - launcher: null

ops: auto # auto, fused or reference
cuda_graph: true # on a GPU, capture the training step as a CUDA graph
seed: 0
run_dir: null # a new or empty folder; null makes a dated one under runs/
resume: null # the folder of a run to continue
teacher: null # a detector to learn from: a run, a checkpoint, or a zoo entry to train first
teacher_share: 1.0 # of each batch's images, how many the teacher looks at
follow_data: false # choose the settings marked auto from the training set, as tuned recipes do
folds: null # cross-validate: train this many runs, each with another part of the images held out
patience: null # stop after this many validations without a better mAP
