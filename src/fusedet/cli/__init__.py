"""The `fusedet` command."""

import gc
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

import fusedet
from fusedet.cli.help import COMMON_KEYS, help_text
from fusedet.cli.terminal import set_up_console
from fusedet.errors import UserError, printable

VERBS = {
    "train": "train a model, or continue a run",
    "eval": "score a checkpoint, an exported model or a file of detections",
    "predict": "run a trained model on images, videos or cameras, and draw, track or label it",
    "export": "write a checkpoint as an ONNX or torch.export file",
    "audit": "find missing boxes, wrong classes and misplaced boxes in the labels",
    "ab": "compare the fused backend with plain PyTorch: speed, memory and accuracy",
    "check-data": "show how a data set is understood, and write it as COCO JSON",
    "doctor": "check this machine, and each kernel against its reference",
}
USAGE = "\n".join(
    [
        "Usage: fusedet VERB [key=value ...]\n",
        *(f"  {verb:12}{summary}" for verb, summary in VERBS.items()),
        "\n`fusedet VERB --help` lists a verb's keys.",
    ]
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a verb. A user's mistake is printed without a traceback, and exits with status 2.

    Args:
        arguments: The verb, then its arguments. The default is the process's command line.
    """
    verb, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if verb in ("-h", "--help", "--version"):
            _print_help(fusedet.__version__ if verb == "--version" else USAGE)
        elif verb not in VERBS:
            raise UserError(f"there is no verb {verb!r}.\n{USAGE}")
        elif verb in COMMON_KEYS and {"-h", "--help"} & set(rest):
            _print_help(help_text(verb, VERBS[verb], rest))
        else:
            set_up_console()
            _run(verb, rest)
            sys.stdout.flush()
    except BrokenPipeError:
        _discard_output()
        sys.exit(141)  # as after SIGPIPE
    except UserError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _run(verb: str, arguments: Sequence[str]) -> None:
    if verb == "doctor":
        _import_without_gc("fusedet.cli.doctor")[0].main(arguments)
    elif verb == "ab":
        _import_without_gc("fusedet.cli.comparison")[0].main(arguments)
    else:
        command = "evaluate" if verb == "eval" else verb.replace("-", "_")
        verbs, _ = _import_without_gc("fusedet.cli.verbs", f"fusedet.commands.{command}")
        verbs.main(verb, arguments)


def _print_help(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # Its reader, such as `head`, has seen enough.
        _discard_output()


def _discard_output() -> None:
    """Python flushes once more as it exits, and would print that error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _import_without_gc(*names: str) -> list[ModuleType]:
    """Import modules with garbage collection paused, which saves a quarter of the time."""
    if "torch" in sys.modules or not gc.isenabled():
        return [*map(importlib.import_module, names)]
    gc.disable()
    try:
        return [*map(importlib.import_module, names)]
    finally:
        gc.freeze()
        gc.enable()
