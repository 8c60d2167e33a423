# @package _global_
# python train.py -m search=optuna, after pip install '.[search]'. It maximises validation mAP.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: ${seed}
      n_startup_trials: 6
    params:
      optim.lr: tag(log, interval(1e-4, 1e-2))
      optim.weight_decay: tag(log, interval(1e-4, 0.2))
      data.augment.mosaic: choice(0.0, 0.5, 1.0)
