import json
import re

import pytest
import torch

from fusedet.checkpoints.reader import read_checkpoint
from fusedet.models import Detector
from fusedet.models.build import restore_model
from tests.cli.conftest import LEARNING, fusedet, metrics_of, train
from tests.cli.test_train import curves, last_weights
from tests.configs import FEW_SHAPES, options, slow_unless_basic
from tests.data.files import image

SHORT = ("data.image_size=64", "trainer.max_epochs=1", "trainer.accelerator=cpu", *FEW_SHAPES)


@pytest.mark.parametrize("entry", slow_unless_basic(options("model")))
def test_every_entry_trains_and_its_checkpoint_scores_the_same(tmp_path, entry):
    fusedet("train", f"model={entry}", *SHORT, "trainer.limit_train_batches=1", "run_dir=run")
    fusedet("eval", "ckpt=run", "trainer.accelerator=cpu", "run_dir=out")
    assert metrics_of(tmp_path / "out")["per_class"] == metrics_of(tmp_path / "run")["per_class"]
    assert read_checkpoint(tmp_path / "run").config["model"]["name"] == entry


@pytest.mark.slow
def test_fitted_anchors_and_averaged_weights_are_what_the_checkpoint_is_scored_with(tmp_path):
    extras = ("model.anchors.fit=true", "optim.ema=0.99", "data.augment.mosaic=0.3")
    short = ("trainer.max_epochs=1", "trainer.limit_train_batches=40")
    plain = train(
        tmp_path / "plain", *LEARNING, "trainer.max_epochs=1", "trainer.limit_train_batches=1"
    )
    fitted = train(tmp_path / "run", *LEARNING, *short, *extras)
    assert fitted["poorly_fitted_boxes"] < plain["poorly_fitted_boxes"]
    fusedet("eval", "ckpt=run", "trainer.accelerator=cpu", "run_dir=out")
    assert metrics_of(tmp_path / "out")["map"] == fitted["map"] > 0
    state = torch.load(tmp_path / "run" / "checkpoints" / "last.ckpt")["state_dict"]
    scored = last_weights(tmp_path / "run")["backbone.conv1.weight"]
    assert torch.equal(scored, state["average.backbone.conv1.weight"])
    assert not torch.equal(scored, state["model.backbone.conv1.weight"])


@pytest.mark.slow
def test_a_classifier_learns_class_folders_and_pretrains_a_detector(tmp_path, capsys):
    for index in range(20):
        for colour in ("navy", "gold"):
            image(tmp_path / "data" / colour / f"{index}.png", (70 + index, 50), colour)
    stages = "model.backbone.stages=[{width:8,depth:1},{block:depthwise,width:16,depth:1,stride:2}]"
    data = ("data=folder", "data.root=data", "data.image_size=64", "trainer.max_epochs=5")
    model = (
        "model=spp_classifier",
        stages,
        "model.backbone.stem_width=8",
        "model.pretrained=false",
    )
    fusedet("train", *model, *data, "trainer.accelerator=cpu", "run_dir=classifier")
    assert metrics_of(tmp_path / "classifier")["top1"] == 1
    assert "val/top1" in curves(tmp_path / "classifier").Tags()["scalars"]

    fusedet("eval", "ckpt=classifier", "data.image_size=[80,120]", "run_dir=out")
    results = json.loads((tmp_path / "out" / "predictions.json").read_text())
    assert [f"/{result['category_name']}/" in result["file_name"] for result in results] == [
        True
    ] * 8

    train(
        tmp_path / "detector",
        stages,
        "model.pretrained=classifier",
        "model.backbone.frozen_stages=2",
    )
    key = "backbone.layer2.0.depthwise.weight"
    assert torch.equal(
        last_weights(tmp_path / "detector")[key],
        read_checkpoint(tmp_path / "classifier").weights[key],
    )
    assert "nothing that fits neck.layers.0, head.predictors.0" in capsys.readouterr().out


def test_a_detector_is_fine_tuned_on_other_classes(tmp_path, trained, shared_data, capsys):
    data = ("data=folder", f"data.root={shared_data / 'cards_sample'}")
    metrics = train(tmp_path / "run", *LEARNING[:4], *data, f"model.pretrained={trained}")
    assert "ace" in metrics["per_class"]
    assert re.search("Classes new: ace, .*; dropped: disc, square", capsys.readouterr().out)


@pytest.mark.slow
def test_a_model_trains_on_patches_and_is_scored_on_whole_images(tmp_path, monkeypatch):
    seen, head_maps = set(), Detector.head_maps

    def watched(model, images):
        seen.update([(model.training, *images.shape[2:])] * len(images))
        return head_maps(model, images)

    monkeypatch.setattr(Detector, "head_maps", watched)
    patches = ("data.image_size=[128,192]", "data.augment.patch=0.5", "data.augment.mosaic=0.5")
    train(tmp_path / "run", *patches)
    assert seen == {(True, 64, 96), (False, 128, 192)}
    seen.clear()
    fusedet("ab", "ckpt=run", "rounds=2", "trainer.accelerator=cpu", "run_dir=ab")
    assert {size for size in seen if size[0]} == {(True, 64, 96)}
    assert (False, 128, 192) in seen


PATCHES = ("data.image_size=128", "data.augment.patch=0.5")


@pytest.fixture
def trained_heights(monkeypatch):
    seen, losses = [], Detector.losses

    def watched(model, images, targets):
        seen.append(images.shape[2])
        return losses(model, images, targets)

    monkeypatch.setattr(Detector, "losses", watched)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("length", ["trainer.max_epochs=4", "trainer.max_steps=12"])
def test_the_last_epochs_show_whole_images(tmp_path, trained_heights, length):
    plain = "data.augment.plain_share=0.25"
    train(tmp_path / "run", *PATCHES, plain, "trainer.max_epochs=99", length)
    assert trained_heights == [64] * 9 + [128] * 3


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_whole_images_follow_a_resumed_runs_length(tmp_path, trained_heights, workers):
    train(tmp_path / "run", *PATCHES, "data.augment.plain_share=0.25", "trainer.max_epochs=2")
    assert trained_heights == [64] * 6
    # Two more steps, of an epoch each, so the fourth epoch is the last.
    longer = ("trainer.max_epochs=99", "trainer.max_steps=8", "data.batch_size=99")
    fusedet("train", "resume=run", *longer, f"data.workers={workers}")
    assert trained_heights[6:] == [64, 128]


def test_a_patch_that_is_too_small_for_the_neck_is_refused(refused):
    small = ("data.image_size=300", "data.augment.patch=0.3", *FEW_SHAPES)
    refused("data.augment.patch gives 96x96 px, too few", "train", *small)


def test_a_size_that_is_too_small_for_a_trained_neck_is_refused(tmp_path, refused, capsys):
    unpadded = "model.neck.layers=[{middle:8,width:16,stride:2,padding:1}" + 4 * (
        ",{middle:8,width:16,stride:1,padding:0}"
    )
    train(tmp_path / "run", f"{unpadded}]", "data.image_size=160")
    capsys.readouterr()
    refused("too small for the layers", "eval", "ckpt=run", "data.image_size=64")


def test_a_stored_model_comes_in_evaluation_mode(trained):
    stored = read_checkpoint(trained)
    model = restore_model(stored, stored.config["model"], stored.image_size)
    assert not any(module.training for module in model.modules())
