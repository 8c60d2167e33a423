_target_: fusedet.models.ConvHead
