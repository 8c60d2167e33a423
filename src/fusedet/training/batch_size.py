"""Finding the batch size for `data.batch_size=auto`."""

import copy
import gc
import logging
import os
from collections.abc import Callable
from dataclasses import replace

import lightning
import torch

from fusedet.config.schema import RunConfig
from fusedet.data import DetectionData
from fusedet.data.loading.batches import collate
from fusedet.data.loading.transfer import to_device
from fusedet.errors import UserError, is_out_of_memory
from fusedet.models.build import task_of
from fusedet.runs.run_folder import is_follower
from fusedet.training import optim
from fusedet.training.loaders import Loaders
from fusedet.training.task import TASKS, Task

log = logging.getLogger(__name__)

_LARGEST = 256
_FEWEST_STEPS_PER_EPOCH = 8
# A captured step keeps its memory while another size of batch warms up beside it.
_USABLE_SHARE = 0.4
# By this the first rank tells those that it starts.
_VARIABLE = "FUSEDET_BATCH_SIZE"


def choose_batch_size(
    config: RunConfig, trainer: lightning.Trainer, data: DetectionData, model: torch.nn.Module
) -> int:
    """The largest size that suits the GPU's memory. Without a GPU it is the config's."""
    device = trainer.strategy.root_device
    if device.type != "cuda":
        log.info("Batch size: %d, since there is no GPU to fill.", config.data.batch_size)
        return config.data.batch_size
    loaders = Loaders(config.data, data.splits["train"], [], config.seed)
    task = TASKS[task_of(config.model)](
        model, replace(data, splits=data.splits | {"val": []}), config.data, config.optim
    )
    if is_follower() and _VARIABLE in os.environ:
        return int(os.environ[_VARIABLE])
    environment = getattr(trainer.strategy, "cluster_environment", None)
    if trainer.world_size > 1 and (
        trainer.num_nodes > 1 or (environment and environment.creates_processes_externally)
    ):
        raise UserError(
            "data.batch_size=auto cannot make separately started processes agree. Run it once "
            "with trainer.devices=1 trainer.max_steps=1, and give the size that it prints."
        )
    free, _ = torch.cuda.mem_get_info(device)
    most = min(
        _LARGEST, len(loaders.train_samples) // trainer.world_size // _FEWEST_STEPS_PER_EPOCH
    )
    size = largest_fitting(
        lambda n: _peak_bytes(trainer, task, loaders, n), _USABLE_SHARE * free, most
    )
    os.environ[_VARIABLE] = str(size)
    log.info("Batch size: %d, for %.1f GB of free GPU memory.", size, free / 1e9)
    return size


def largest_fitting(peak_bytes: Callable[[int], int], budget: float, most: int) -> int:
    """The largest power of two up to `most` whose step stays within the budget, or else 1."""
    size = 1
    while 2 * size <= max(most, 2):
        try:
            if peak_bytes(2 * size) > budget:
                break
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            break
        size *= 2
    gc.collect()
    torch.cuda.empty_cache()
    return size


def _peak_bytes(trainer: lightning.Trainer, task: Task, loaders: Loaders, size: int) -> int:
    """The peak memory of one step on a copy of the model, on the image with the most boxes."""
    device, samples = trainer.strategy.root_device, copy.copy(loaders.train_samples)
    if loaders.config.augment.plain_share:  # The last epochs have the largest images.
        samples.first_plain_epoch = 0
    records = task.data.splits["train"]
    fullest = max(range(len(records)), key=lambda index: len(records[index].truth.labels))
    batch = collate([samples[epoch, fullest] for epoch in range(size)])
    # torch keeps the first plan that it has used for a shape, however it was chosen, and never
    # searches again. So cuDNN must meet these shapes first in training, with memory to spare.
    with torch.cuda.device(device), torch.backends.cudnn.flags(enabled=False):
        torch.cuda.reset_peak_memory_stats()
        model, batch = copy.deepcopy(task.model).to(device), to_device(batch, device)
        with trainer.precision_plugin.forward_context():
            losses = task.compute_losses(model, task.images_of(batch), batch.targets)
        torch.stack(list(losses.values())).sum().backward()
        optim.make_optimizer(model, task.optim_config, fused=False).step()
        return torch.cuda.max_memory_allocated()
