"""Explaining full disks, exhausted memory, GPU faults and lost ranks, with what to do next."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from fusedet.errors import UserError, first_line, is_out_of_memory

_LOST_WORKER = re.compile(r"DataLoader worker .*(killed|exited)|shared memory")
_GPU_FAULT = re.compile(r"CUDA error|CUDNN_STATUS_EXECUTION_FAILED|CUBLAS_STATUS_EXECUTION_FAILED")
_LOST_RANK = re.compile(r"Connection (closed|reset) by peer|remote process exited")
_FILE_FAULTS = (errno.EACCES, errno.EFBIG, errno.EIO, errno.EROFS, errno.ESTALE)


@contextmanager
def faults_explained() -> Iterator[None]:
    """Re-raise memory, disk, GPU, worker and rank failures as a `UserError` with a remedy."""
    try:
        yield
    except UserError as error:
        # A worker's error comes with its whole traceback in front.
        if "in DataLoader worker process" not in str(error):
            raise
        raise UserError(re.split(r"\nfusedet\.[\w.]+Error: ", str(error))[-1].strip()) from error
    except (MemoryError, RuntimeError, OSError) as error:
        if (cure := _cure_for(error)) is None:
            raise
        raise UserError(cure) from error


def _cure_for(error: Exception) -> str | None:
    if _LOST_WORKER.search(str(error)):
        return (
            "A loader's worker was killed or ran out of shared memory. Lower data.workers or "
            "data.cache_gb, or enlarge /dev/shm (docker run --shm-size)."
        )
    if is_out_of_memory(error):
        return (
            "Out of memory. Lower data.batch_size (trainer.accumulate_grad_batches makes up for "
            "it) or data.image_size. On a GPU, try data.batch_size=auto or cuda_graph=false."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full ({error.filename or error.strerror}). Free some space."
    if isinstance(error, OSError) and error.errno in _FILE_FAULTS:
        return f"{error.filename or 'A file'}: {error.strerror}. Check the disk and permissions."
    if _LOST_RANK.search(str(error)):
        return "Another process of this run has stopped. Its own message says why."
    if _GPU_FAULT.search(str(error)):
        return (
            f"The GPU has failed: {first_line(error).rstrip('.')}. `fusedet doctor` checks it and "
            "the kernels. To go on with PyTorch's alone, add ops=reference cuda_graph=false "
            "data.decode=workers."
        )
    return None
