# Arguments of Lightning's Trainer. Add any other with +trainer.name=value.
max_epochs: 30
max_steps: -1
max_time: null
accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
sync_batchnorm: false # norms use the statistics of all devices' images
precision: auto # mixed on a GPU or CPU that gains from it, else 32-true
gradient_clip_val: 10.0
accumulate_grad_batches: 1
check_val_every_n_epoch: 1
limit_train_batches: 1.0
limit_val_batches: 1.0
log_every_n_steps: 10
deterministic: false
enable_progress_bar: true
profiler: null
