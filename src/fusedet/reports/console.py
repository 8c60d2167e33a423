"""Printing fusedet's messages and progress, in a terminal or a notebook."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

import rich
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from fusedet.errors import printable

TITLES = {"map": "mAP", "map50": "mAP50", "voc07": "VOC07 AP", "top1": "Top-1"}
TITLES |= {"precision": "Precision", "recall": "Recall"}

# Advice that does not apply to how fusedet uses these libraries.
_IGNORED_WARNINGS = (
    ".*does not have many workers",
    ".*LeafSpec",
    ".*is smaller than the logging interval",
    ".*It is recommended to use `self.log",
    ".*module.s. in eval mode at the start of training",
    ".*The following callbacks|.*Be aware that when using `ckpt_path`",
    ".*it is recommended to use `Trainer.devices=1",
    ".*declarative_base",
    ".*GPU available but not used|CUDA initialization: ",  # The run says that itself.
)


class _Printer(logging.Handler):
    """Prints through rich, which keeps lines clear of the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else None)


def say(text: str = "", style: str | None = None) -> None:
    """Print text literally: brackets in a name are not rich markup."""
    rich.get_console().print(
        printable(text), style=style, markup=False, emoji=False, highlight=False, soft_wrap=True
    )


def remarks(metrics: Mapping[str, Any]) -> list[str]:
    """What has to be said wherever these scores are shown: how sure they are, and of what."""
    lines, images = [], metrics.get("images")
    if bounds := {
        title: b for key, title in TITLES.items() if (b := metrics.get(f"{key}_interval"))
    }:
        spans = (f"{title} {low:.3f} to {high:.3f}" for title, (low, high) in bounds.items())
        lines.append(f"95% interval: {', '.join(spans)}.")
    if images != metrics.get("split_images"):
        lines.append(
            f"These are the scores of only {images:,} of the split's {metrics['split_images']:,} "
            "images (trainer.limit_val_batches)."
        )
    if clean := metrics.get("clean"):
        scores = [
            f"{t} {clean[key]:.3f}" for key, t in TITLES.items() if clean.get(key) is not None
        ]
        others = f"On the other {clean['images']:,}: {', '.join(scores)}."
        lines.append(
            f"{images - clean['images']:,} of the {images:,} images are copies of training images "
            f"or from their clips. {others if scores else 'No clean image is left to score.'}"
        )
    return lines


def print_messages(level: int = logging.INFO) -> None:
    """Print fusedet's log from `level` up, and silence other libraries' irrelevant warnings."""
    log = logging.getLogger("fusedet")
    log.setLevel(logging.DEBUG)  # for the run's log.txt
    log.propagate = False
    log.handlers = [*(h for h in log.handlers if not isinstance(h, _Printer)), _Printer(level)]
    for message in _IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", message)


def progress_bar(show: bool) -> Progress:
    """Make a progress bar, which shows only on a terminal. Its tasks need a `note` field."""
    console, handlers = rich.get_console(), logging.getLogger("fusedet").handlers
    verbose = all(h.level <= logging.INFO for h in handlers if isinstance(h, _Printer))
    return Progress(
        "{task.description}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        "{task.fields[note]}",
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not (show and verbose and console.is_terminal),
    )
