"""Batches as the loader hands them to a step: pixels on the device, and the rest on the host."""

import torch

from fusedet.data.loading.batches import Batch
from fusedet.data.loading.render import Sources, render
from tests.detection.test_multibox_kernels import random_targets


def random_batch(images, boxes, size, device="cpu", further_tiles=0, source=(40, 48)):
    tiles = images + further_tiles
    regions = torch.tensor([0.0, 0, 1, 1]).repeat(tiles, 1)
    regions[:further_tiles, 2] = regions[images:, 0] = 0.5
    sources = Sources(
        torch.randint(256, (tiles, *source, 3), dtype=torch.uint8).to(device),
        torch.tensor(source).repeat(tiles, 1),
        torch.tensor([0.0, 0, *source[::-1]]) + torch.rand(tiles, 4),
        torch.eye(3, 4) + torch.randn(tiles, 3, 4) / 16,
        regions,
        torch.arange(further_tiles),
    )
    return Batch(sources, random_targets(images, boxes), torch.arange(images), size=size)


def images_of(batch):
    return render(batch.sources, batch.size)
