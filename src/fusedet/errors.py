"""The errors for a user's mistakes, and explanations of other libraries' errors."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

# Only a GPU's has a class of its own, and even that only where torch's allocator runs out.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc|ALLOC_FAILED")

_LOST_WORKER = re.compile(r"DataLoader worker .*(killed|exited)|shared memory")
_GPU_FAULT = re.compile(r"CUDA error|CUDNN_STATUS_EXECUTION_FAILED|CUBLAS_STATUS_EXECUTION_FAILED")
_LOST_RANK = re.compile(r"Connection (closed|reset) by peer|remote process exited")
# A password may hold spaces, and a path has lost one of the two slashes.
_ADDRESS = re.compile(r"\b(?:https?|rt[sm]ps?|rtp|srt|tcp|udp):/+(?:[^\s/:]*:[^@\n/]*@)?\S*", re.I)
_LOGIN_WITHOUT_SCHEME = re.compile(r"(?<![\w:/])[\w.-]+:[^\s/]+@(?=[\w.-]+[:/])")
_FILE_FAULTS = (errno.EACCES, errno.EFBIG, errno.EIO, errno.EROFS, errno.ESTALE)


class UserError(Exception):
    """A mistake in the user's input or set-up. The message names the place and the cure.

    The command line prints it without a traceback.
    """

    def __init__(self, message: object = "") -> None:
        super().__init__(without_secrets(str(message)))


class SettingError(ValueError):
    """A value that a part has checked and refuses. `config_section` adds the key to its message."""


def printable(text: str) -> str:
    """Escapes control characters, since a file's name can hold a terminal's commands."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)


def without_secrets(text: str) -> str:
    """Hides the user, the password and the query of each address."""

    def hidden(address: re.Match[str]) -> str:
        place, mark, query = address[0].partition("?")
        if "@" in query:  # Either a password holds the ?, or the query holds the @.
            return re.sub(r"(:/+).*", r"\1***", place, count=1)
        return re.sub(r"(:/+).*@", r"\1***@", place, count=1) + (mark and "?***")

    return _LOGIN_WITHOUT_SCHEME.sub("***@", _ADDRESS.sub(hidden, text))


def first_line(error: BaseException) -> str:
    """The error's message, without the lines of general advice that torch adds."""
    return str(error).strip().partition("\n")[0]


def is_out_of_memory(error: BaseException) -> bool:
    named = type(error).__name__ == "OutOfMemoryError"  # torch is too slow to import here
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and (named or bool(_OUT_OF_MEMORY.search(str(error))))
    )


@contextmanager
def config_section(key: str) -> Iterator[None]:
    """Turns a failed check of the settings under `key` into a `UserError` that names the key.

    Only pydantic's errors and `SettingError` are checks. Any other error is a bug, and passes.
    """
    try:
        yield
    except ValidationError as error:
        raise UserError(_describe(key, error)) from error
    except SettingError as error:
        raise UserError(f"{key}: {error}") from error


def _describe(section: str, error: ValidationError) -> str:
    first = error.errors()[0]
    key = ".".join(filter(None, [section, *map(str, first["loc"])]))
    if first["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"{key} is not a setting. Remove it, or check its spelling with --help."
    if first["type"].startswith("missing"):
        return f"{key} is missing. Give it a value."
    reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    if isinstance(first["input"], dict) or type(first["input"]).__name__ == "ArgsKwargs":
        return f"{key}: {reason}." if key else f"{reason}."
    return f"{key}={first['input']!r}: {reason}."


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
