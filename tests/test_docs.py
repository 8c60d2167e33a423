"""The examples in docs/extending.md and docs/api.md run."""

import importlib
import json
import re
import runpy
import shlex
import shutil

import pytest
import torch
from PIL import Image

import fusedet
from fusedet import ops
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.data.reading import folder
from fusedet.data.shapes import Shapes
from fusedet.ops._extension import builder
from tests.cli.conftest import fusedet as shell
from tests.configs import FEW_SHAPES, TINY, as_overrides
from tests.models.test_zoo import assert_both_paths_take_the_same_step, model_of
from tests.programs import REPOSITORY

PAGE = (REPOSITORY / "docs" / "extending.md").read_text()


@pytest.fixture(autouse=True)
def _with_the_pages_files(tmp_path, monkeypatch):
    for name, content in re.findall(r"```\w+\n(?:#|//) (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)


def test_a_backbone_is_one_class_and_one_yaml_file():
    (command,) = re.findall(r"PYTHONPATH=\. fusedet (.*)", PAGE)
    small = (*FEW_SHAPES, "data.image_size=64", "trainer.max_epochs=1", "run_dir=run")
    shell(*shlex.split(command), *small, "+model.backbone.frozen_stages=1")
    run = fusedet.train(resume="run", epochs=2)
    model = fusedet.load(run.best).model
    assert type(model.backbone).__module__ == "my_backbone"
    assert [level.stride for level in model.neck.levels] == [8, 16, 32]
    weights = read_checkpoint(run.best.with_name("last.ckpt")).weights
    steps = [int(weights[f"backbone.features.{index}.1.num_batches_tracked"]) for index in range(5)]
    assert steps == [0, 0, 4, 4, 4]


def test_a_block_and_a_head(tmp_path):
    own = (f"hydra.searchpath=[file://{tmp_path}/my_configs]", "model/backbone=plain")
    model = model_of(*own, "model/head=pointwise", factor=4)
    assert type(model.backbone.layer2[0]).__name__ == "PlainBlock"
    assert type(model.head).__name__ == "PointwiseHead"
    assert_both_paths_take_the_same_step(model)


def test_a_format(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "FORMATS", dict(folder.FORMATS))
    for split in ("train", "val"):
        (tmp_path / "data" / split).mkdir(parents=True)
        Image.effect_noise((80, 60), 50).save(tmp_path / "data" / split / "a.png")
        rows = {"a.png": [["cat", 1, 2, 30, 40]], "gone.png": []}
        (tmp_path / "data" / split / "boxes.json").write_text(json.dumps(rows))
    importlib.import_module("my_format")
    data = fusedet.data.read_folder("data")
    assert data.splits["val"][0].truth.boxes.tolist() == [[1, 2, 30, 40]]
    assert "there is no image gone.png" in data.problems[0]
    run = fusedet.train(data="data", overrides=as_overrides(*TINY, "data.format=boxes"))
    assert run.metrics["per_class"]["cat"]["objects"] == 1


def test_a_kernel(tmp_path, monkeypatch):
    ops.resolve_backend("cpu")
    sources = shutil.copytree(builder.SOURCES, tmp_path / "csrc", dirs_exist_ok=True)
    monkeypatch.setattr(builder, "SOURCES", sources)
    kernel = sources / "cpu" / "squared_relu.cpp"
    assert kernel in builder.cpu_recipe().compile_commands
    squared_relu = runpy.run_path("ops/squared_relu.py")["squared_relu"]
    builder.load(builder.host_recipe("example", [kernel, sources / "cpu" / "device.cpp"], ["-O1"]))
    for dtype in (torch.float64, torch.bfloat16):
        x = torch.randn(2, 3, 4, 5, dtype=dtype, requires_grad=True)
        y, expected = squared_relu(x), x.relu().square()
        assert "Fused" in y.grad_fn.name()
        torch.testing.assert_close(y, expected)
        torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, expected)))


@pytest.mark.slow  # It downloads weights.
def test_the_apis_page(tmp_path):
    data = shutil.copytree(Shapes(train=4, val=2, test=2).folder(), tmp_path / "my_folder")
    Image.open(next(data.glob("val/*.png"))).save("photo.jpg")
    page, names = (REPOSITORY / "docs" / "api.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code.replace("epochs=50", "epochs=1"), names)
    assert (names["metrics"]["split"], names["path"].suffix) == ("test", ".onnx")
    assert names["config"].trainer.max_epochs == 60
