"""Fine-tuning a run, and the command line's short forms."""

import os
import re
import subprocess
import sys

import pytest
import torch
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser

import fusedet as api
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.cli import VERBS
from fusedet.cli.help import COMMON_KEYS
from fusedet.cli.jobs import run_command
from fusedet.config.arguments import quote_path, spelled_out
from fusedet.config.hints import known_keys
from fusedet.config.job import compose_job
from fusedet.config.resolve import inherited_settings, resolve
from fusedet.config.schema import RunConfig
from fusedet.data.dataset import load_data
from fusedet.errors import UserError
from fusedet.settings import with_overrides
from fusedet.training.assembly import new_model
from tests.cli.conftest import command_line_state, fusedet, metrics_of
from tests.configs import FEW_SHAPES, TINY, as_overrides, compose
from tests.data.files import DOG
from tests.data.test_more_data import BIRD, folder, numbered
from tests.deploy.checkpoints import saved


def composed(verb, *arguments):
    jobs = []
    with command_line_state():
        run_command(verb, arguments, lambda job: jobs.append(job) or 0.0)
    return jobs[0].values


@pytest.fixture(scope="module")
def plus(tmp_path_factory):
    settings = {"model": "ssd_resnet_plus", "data": "folder", "model.neck.width": 48}
    settings |= {"data.image_size": 448, "data.resize": "letterbox", "model.name": "mine ${x}"}
    run_dir = tmp_path_factory.mktemp("plus") / "Jörg's run"
    saved(run_dir / "checkpoints" / "best.ckpt", compose_job("train", settings).values)
    return run_dir


def test_a_run_gives_its_architecture_its_recipe_and_its_image_size(plus, tmp_path):
    root = folder(tmp_path / "My Data (1)", "voc", numbered("a", 2))
    values = composed("train", f"model.pretrained={plus}", f"data={root}", "model.head.depth=1")
    expected = read_checkpoint(plus).config["model"] | {"pretrained": str(plus)}
    expected["head"]["depth"] = 1
    assert (values["model"], values["optim"]["ema"]) == (expected, 0.995)
    settings = {"model.pretrained": plus, "data": "folder", "data.root": root}
    job = compose_job("train", settings | {"model.head.depth": 1})
    assert job.values == values
    config = resolve(job)[0]
    assert (config.data.image_size, config.data.resize) == ((448, 448), "letterbox")
    assert ("model.loss.min_side" in job.auto, "model.neck.first_stride" in job.auto) == (
        True,
        False,
    )


def test_a_runs_own_name_stands_for_the_parts_that_its_entry_had_then(tmp_path):
    earlier = compose("model=ssd_resnet_plus", "model/neck=fpn", "model/head=tower")
    earlier["model"]["name"] = "ssd_resnet_plus"
    run = saved(tmp_path / "best.ckpt", earlier)
    typed = composed("train", "model=ssd_resnet_plus", f"model.pretrained={run}")
    called = compose_job("train", {"model": "ssd_resnet_plus", "model.pretrained": run}).values
    assert typed["model"]["neck"] == called["model"]["neck"] == earlier["model"]["neck"]


@pytest.mark.slow
def test_what_is_named_goes_before_the_runs_own(plus):
    def values(**settings):
        return compose_job("train", {"model.pretrained": plus} | settings).values

    swapped = values(**{"model/head": "separable", "data.image_size": 96})
    assert swapped["model"]["head"] == {
        "_target_": "fusedet.models.SeparableHead",
        "kernel_size": 3,
    }
    assert (swapped["model"]["neck"]["width"], swapped["data"]["image_size"]) == (48, 96)
    assert values(model="ssd_resnet50")["model"]["name"] == "ssd_resnet50"
    assert values(experiment="mlperf_coco")["model"]["name"] == "ssd_resnet34"


@pytest.mark.slow
def test_a_sweep_fine_tunes_and_takes_model_files(plus, tmp_path, refused):
    def names(*arguments):
        jobs = []
        with command_line_state():
            run_command("train", ["-m", *arguments], lambda j: jobs.append(j) or 0.0)
        return [job.values["model"]["name"] for job in jobs]

    assert names(f"model.pretrained={plus}", "seed=0,1", "run_dir=a") == ["mine ${x}"] * 2
    (tmp_path / "own.yaml").write_text("defaults: [ssd_resnet, _self_]")
    assert names("model=own.yaml,ssd_resnet50", "run_dir=b") == ["own", "ssd_resnet50"]
    other = saved(tmp_path / "other.ckpt", compose())
    refused("different architectures", "train", "-m", f"model.pretrained={plus},{other}")


@pytest.mark.parametrize("verb", ["predict", "export", "audit"])
def test_a_data_sets_length_of_training_does_not_reach_a_command_without_a_trainer(verb):
    own, stored = compose_job(verb, {"data": "shapes"}).for_checkpoint()
    assert own == compose_job(verb, {}).for_checkpoint()[0]
    assert stored["data.kind"] == "shapes"


def test_a_model_file(tmp_path, refused):
    file = tmp_path / "my models" / "größer.yaml"
    file.parent.mkdir()
    file.write_text("defaults: [ssd_resnet_plus, _self_]\nneck: {width: 128}\npredictor_gain: 1e-2")
    values = composed("train", f"model={file}", "data=folder", "model/head=spp")
    model = values["model"]
    assert (model["name"], model["neck"]["width"], model["predictor_gain"]) == ("größer", 128, 0.01)
    assert (model["head"]["hidden"], values["optim"]["ema"]) == (64, 0.995)
    file.write_text(yaml.safe_dump(values))  # as a run's config.yaml
    assert compose_job("train", {"model": file, "data": "folder"}).values == values
    for content, message in (("- 1", "describes no model"), ("a: [", "not valid YAML.*line 1")):
        file.write_text(content)
        refused(message, "train", f"model={file}")
    refused("gone.yaml cannot be read", "train", "model=gone.yaml")


@pytest.mark.parametrize(
    ("arguments", "kind", "root"),
    [
        (["data=voc"], "folder", "voc"),
        (["data=voc", "data.root=voc"], "voc", "voc"),
        (["data=../data/coco"], "folder", "../data/coco"),
        (["data=[jörg (1), 'a,b',007]"], "folder", ["jörg (1)", "a,b", "007"]),
    ],
)
def test_a_folder_in_place_of_a_data_config(tmp_path, arguments, kind, root):
    (tmp_path / "voc").mkdir()
    spelled = [quote_path(a, False) for a in spelled_out("train", arguments, sweeping=False)]
    parsed = OverridesParser.create().parse_overrides(spelled)
    assert {o.key_or_group: o.value() for o in parsed} == {"data": kind, "data.root": root}


def test_a_sweep_over_lists_of_folders():
    assert quote_path("data.root=a b,[a b,c]", sweeping=True) == "data.root='a b',['a b','c']"


@pytest.mark.parametrize(
    ("command", "cure"),
    [
        ("train epochs=5", "Write trainer.max_epochs=5"),
        ("train --epochs 5", "Write trainer.max_epochs=5"),
        ("train +lr=0.1", "Write optim.lr=0.1"),
        ("train batch=4", "Write data.batch_size=4"),
        ("export imgsz=640", "Write data.image_size=640"),
        ("train conf=0.5", "Write model.postprocess.score_threshold=0.5"),
        ("predict conf=0.5", "Write score_threshold=0.5"),
        ("train device=cpu", "Write trainer.accelerator=cpu"),
        ("train device=0,1", r"'trainer.devices=\[0,1\]'"),
        ("eval weights=a.ckpt", "Write ckpt=a.ckpt"),
        ("eval epochs=5", "eval has no such setting"),
        ("eval model=runs/a", "Write ckpt=RUN"),
        ("train model=best.ckpt", "write model.pretrained=best.ckpt"),
        ("train model.head=spp", "Write model/head=spp"),
        ("train backbone=resnet34", "Write model/backbone=resnet34"),
        ("train resume=true run_dir=runs/a", "Write resume=runs/a"),
        ("train --resume", "written as resume=VALUE"),
        ("train data=a/b data.root=c", "Give only one"),
    ],
)
def test_the_right_spelling_is_named(refused, command, cure):
    refused(cure, *command.split())


def test_the_api_names_the_right_spelling():
    with pytest.raises(UserError, match=r"Write data\.image_size=640"):
        api.train(overrides={"imgsz": 640})
    with pytest.raises(UserError, match="it takes the folder of the run"):
        api.train(resume=True)


@pytest.mark.slow
@pytest.mark.parametrize("verb", COMMON_KEYS)
def test_help_has_examples_and_only_real_keys(verb, capsys):
    fusedet(verb, "--help")
    text = capsys.readouterr().out
    assert f"Examples:\n  fusedet {verb} " in text
    assert re.search(r"run_dir=null +\w", text)
    assert "_target_" not in text
    keys = {example.partition("=")[0].replace("/", ".") for example in COMMON_KEYS[verb]}
    assert keys <= set(known_keys(verb, []))
    assert {*COMMON_KEYS, "doctor"} == VERBS.keys()


@pytest.mark.slow
def test_help_survives_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "fusedet", "train", "--help"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_patches_are_trained_on_the_fitted_anchors():
    patches = ("data.image_size=128", "data.augment.patch=0.5", "model.anchors.fit=true")
    config = RunConfig(**compose(*TINY, *FEW_SHAPES, *patches))
    model, stored, _ = new_model(config, load_data(config.data, ["train"], "detect"))
    first = model(torch.zeros(2, 3, 64, 64)).anchors[0, 2:]
    assert first.tolist() == pytest.approx(stored["anchors"]["fitted"][0][0])


@pytest.mark.slow
def test_the_loop_from_a_run_to_its_successor_on_more_data(tmp_path):
    old = folder(tmp_path / "old", "yolo", numbered("a", 10, [DOG]))
    new = folder(tmp_path / "new", "voc", numbered("b", 4, [BIRD]))
    settings = as_overrides(*TINY, "model.anchors.fit=true", "data.val_fraction=0.5")
    first = api.train(data=old, run_dir="first", overrides=settings)
    # At the default fraction the names alone would hold out fewer of the old images.
    fusedet("train", "model.pretrained=first", "data=[new,old]", *TINY[-4:], "run_dir=second")
    before, after = read_checkpoint(first.dir), read_checkpoint(tmp_path / "second")
    assert after.classes == ["bird", "cat", "dog"]
    assert after.config["model"]["anchors"] == before.config["model"]["anchors"]
    assert after.config["data"]["root"] == [str(new), str(old)]
    for split, keys in before.split.images.items():
        assert {*keys} <= {*after.split.images[split]}
    scored = [metrics_of(tmp_path / "second"), api.evaluate("second")]
    objects = {metrics["per_class"]["dog"]["objects"] for metrics in [first.metrics, *scored]}
    assert objects == {len(before.split.images["val"])}


@pytest.mark.parametrize(
    ("stored", "typed", "expected"),
    [
        ((True, 128), {}, (True, 128)),
        ((True, 128), {"data.tile_size": 96}, (True, 96)),
        ((True, 128), {"data.tile": False}, (False, None)),
        ((True, [64, 64]), {"data.image_size": 96}, (True, None)),
        ((False, [480, 640]), {}, (False, None)),
        ((None, [480, 640]), {}, (None, None)),
        ((None, [480, 640]), {"data.tile": True}, (True, None)),
    ],
)
def test_a_run_on_tiles_is_fine_tuned_on_tiles_of_its_scale(tmp_path, stored, typed, expected):
    settings = {"data": "folder", "data.image_size": 64}
    settings |= {"data.tile": stored[0], "data.tile_size": stored[1]}
    run = saved(tmp_path / "a.ckpt", compose_job("train", settings).values)
    job = compose_job("train", {"model.pretrained": run, "data": "folder"} | typed)
    data = with_overrides(job.values, inherited_settings(job, read_checkpoint(run)))["data"]
    assert (data["tile"], data["tile_size"]) == expected
