_target_: fusedet.models.SSDLiteHead
kernel_size: 3
