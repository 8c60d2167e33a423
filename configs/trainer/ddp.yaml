# One process for each GPU, or those that torchrun or SLURM started. On the CPU, set devices.
defaults:
  - default

strategy: ddp
devices: auto
num_nodes: auto
