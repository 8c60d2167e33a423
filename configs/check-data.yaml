# The groups are training's, so that its command line can be checked as it is.
defaults:
  - _self_
  - hydra_settings
  - model: ssd_resnet
  - optim: adamw
  - trainer: default
  - data: shapes
  - optional recipe: ${data}_${oc.select:model/recipe,none}
  - experiment: null

follow_data: false # as in train.yaml
run_dir: null # a new or empty folder; null makes a dated one under runs/
