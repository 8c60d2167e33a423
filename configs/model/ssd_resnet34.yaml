# MLPerf's SSD300-ResNet34. experiment=mlperf_coco has its recipe.
defaults:
  - ssd_resnet
  - _self_
  - override backbone: resnet34
  - override recipe: ssd_resnet34

name: ssd_resnet34
predictor_gain: 1.0

postprocess:
  score_threshold: 0.05
  candidates_per_class: 200
