"""Times a whole `predict` call against Ultralytics' YOLO11n in OpenVINO, from an array to boxes.

python -m fusedet.bench.yolo CKPT PHOTO

It needs `pip install ultralytics openvino`. Ultralytics is under the AGPL, and no dependency.
"""

import argparse
import importlib
import statistics
import tempfile
from collections.abc import Sequence
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from fusedet.bench.measuring import Step, hardware, has_bfloat16, speedup, time_interleaved
from fusedet.data.images import decode_image
from fusedet.deploy import load
from fusedet.deploy.runtime import Precision

_HINTS: dict[Precision, str] = {"float32": "f32", "bfloat16": "bf16"}
_CPU = torch.device("cpu")


def yolo_step(folder: str, image: Any, size: Sequence[int], precision: Precision) -> Step:
    """Ultralytics' own `predict`, held to a precision and to torch's number of threads."""
    core = importlib.import_module("openvino").Core
    settings = {"INFERENCE_PRECISION_HINT": _HINTS[precision], "ENABLE_CPU_PINNING": False}
    settings |= {"INFERENCE_NUM_THREADS": (threads := torch.get_num_threads())}
    compile_model = core.compile_model

    def held(own: Any, model: Any, *_: Any, **__: Any) -> Any:
        return compile_model(own, model, "CPU", settings)

    model = importlib.import_module("ultralytics").YOLO(folder, task="detect")
    step = partial(model.predict, image, imgsz=list(size), verbose=False)
    with patch.object(core, "compile_model", held):
        step()
    torch.set_num_threads(threads)  # which Ultralytics changes
    return step


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ckpt")
    parser.add_argument("photo", type=Path)
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args(arguments)
    image, threads = decode_image(options.photo), torch.get_num_threads()
    detectors = {p: load(options.ckpt, _CPU, p) for p in list(_HINTS)[: 1 + has_bfloat16()]}
    size = detectors["float32"].framing.size
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        # With random weights it finds nothing, so its NMS has less to do than ours.
        yolo = importlib.import_module("ultralytics").YOLO("yolo11n.yaml")
        folder = yolo.export(format="openvino", imgsz=list(size))
        torch.set_num_threads(threads)
        print(f"{size[0]}x{size[1]} px on {hardware(_CPU)}")
        for precision, detector in detectors.items():
            steps = {"YOLO11n": yolo_step(folder, image, size, precision)}
            steps["fusedet"] = partial(detector.predict, image)
            seconds = time_interleaved(steps, _CPU, options.rounds)
            times = (f"{name} {1000 * statistics.median(s):.1f} ms" for name, s in seconds.items())
            print(f"{precision}: {', '.join(times)}: {speedup(*seconds.values())}")


if __name__ == "__main__":
    main()
