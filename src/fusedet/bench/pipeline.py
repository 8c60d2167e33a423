"""Measuring `predict` on a folder or a video against the network's own rate.

python -m fusedet.bench.pipeline CKPT SOURCE
"""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from fusedet.bench.measuring import hardware, speedup, time_interleaved
from fusedet.commands.predict import predict
from fusedet.data.images import DecodedImage, read_image
from fusedet.deploy import Predictor, load
from fusedet.deploy.overlap import batched
from fusedet.deploy.sources import find_sources, is_video
from fusedet.training.allocator import keep_freed_memory

_BATCH_SIZE = 8
_KEPT_BATCHES = 8


def decoded(predictor: Predictor, source: Path, every: int) -> tuple[list[DecodedImage], int]:
    """The source's first images, and how many it has."""
    most = _KEPT_BATCHES * _BATCH_SIZE
    if not is_video(source):
        files = find_sources(source)
        return [read_image(file.path, predictor.framing.size) for file in files[:most]], len(files)
    from fusedet.deploy.video import VideoReader

    with closing(VideoReader(source)) as video:
        frames = video.frames(every)
        first = itertools.islice(frames, most)
        images = [DecodedImage(video.pixels(frame, frame.size), frame.size) for frame in first]
        return images, len(images) + sum(1 for _ in frames)


def infer_only(predictor: Predictor, images: Sequence[DecodedImage], count: int) -> None:
    for batch in batched(itertools.islice(itertools.cycle(images), count), _BATCH_SIZE):
        predictor.infer(batch, predictor.score_threshold)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ckpt")
    parser.add_argument("source", type=Path)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    keep_freed_memory()  # as the command line does
    predictor = load(options.ckpt)
    images, count = decoded(predictor, options.source, options.every)
    keys = {"ckpt": options.ckpt, "source": str(options.source), "every": options.every}
    keys |= {"split": "val", "score_threshold": None, "draw": True, "device": "auto", "ops": "auto"}

    def command() -> None:
        with tempfile.TemporaryDirectory() as folder:
            predict(keys | {"run_dir": folder}, {"data.batch_size": _BATCH_SIZE})

    steps = {"network": lambda: infer_only(predictor, images, count), "command": command}
    seconds = time_interleaved(steps, predictor.device, options.rounds, capture=False)
    print(f"{count} images on {hardware(predictor.device)}")
    for name, samples in seconds.items():
        print(f"{name}: {count / statistics.median(samples):.1f} a second")
    print(f"The command's share of the network's rate: {speedup(*seconds.values())}")


if __name__ == "__main__":
    main()
