# @package _global_
# python train.py -m launcher=slurm ..., after pip install '.[slurm]'. Each trial is a job.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    partition: null
    timeout_min: 720
    gpus_per_node: 1
    cpus_per_task: 8
    mem_gb: 32
    array_parallelism: 16
