"""Reading and writing on threads of their own, while the network runs on the caller's."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")


def batched(items: Iterable[Item], size: int) -> Generator[list[Item], None, None]:
    pending = iter(items)
    yield from iter(lambda: list(itertools.islice(pending, size)), [])


def read_ahead(batches: Iterator[list[Item]]) -> Generator[list[Item], None, None]:
    """Yields each batch while the next is made. Closing it waits for that one."""
    with ThreadPoolExecutor(1, "fusedet-read") as thread:
        following: Future[list[Item]] = thread.submit(next, batches, [])
        while batch := following.result():
            following = thread.submit(next, batches, [])
            yield batch


@contextmanager
def write_behind() -> Iterator[Callable[[Callable[[], None]], None]]:
    """Gives a function that starts a task once the one before has ended, or raises its error.

    The last task ends even after Ctrl-C, so that no file is left half written.
    """
    with ThreadPoolExecutor(1, "fusedet-write") as thread:
        latest: Future[None] = thread.submit(lambda: None)

        def start(task: Callable[[], None]) -> None:
            nonlocal latest
            latest.result()
            latest = thread.submit(task)

        yield start
        latest.result()
