_target_: fusedet.models.SeparableHead
kernel_size: 3
