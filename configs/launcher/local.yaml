# @package _global_
# launcher=slurm without a cluster: all trials at once on this machine, each in its own process.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  launcher:
    timeout_min: 720
