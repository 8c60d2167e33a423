"""A checkpoint's boxes and classes carry over to a model of other classes."""

import functools

import pytest
import torch
from omegaconf import OmegaConf

from fusedet import ops
from fusedet.models import load_pretrained
from fusedet.models.build import build_model
from tests.configs import TINY, compose, options
from tests.deploy.checkpoints import saved
from tests.programs import REPOSITORY

OLD = ["cat", "dog", "eel"]
IMAGES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _plain_inference():
    with ops.backend("reference"), torch.no_grad():
        yield


@functools.cache
def tiny():
    return compose(*TINY)["model"]


def config_with(**parts):
    files = {p: REPOSITORY / "configs" / "model" / p / f"{name}.yaml" for p, name in parts.items()}
    return tiny() | {p: OmegaConf.to_object(OmegaConf.load(file)) for p, file in files.items()}


def old_and_new(folder, config, classes, new_config=None):
    old = build_model(config, OLD, (64, 64)).eval()
    for parameter in old.head.predictors.parameters():
        parameter.normal_(std=0.5)
    saved(folder / "a.ckpt", {"model": config}, old.state_dict(), OLD)
    new = build_model(new_config or config, classes, (64, 64)).eval()
    load_pretrained(new, str(folder / "a.ckpt"), classes)
    return old, new


def outputs(model):
    return model.boxes_and_scores(model(IMAGES))


@pytest.mark.parametrize("loss", options("model/loss"))
@pytest.mark.parametrize("head", options("model/head"))
def test_added_and_reordered_classes_leave_the_old_ones_scores(tmp_path, head, loss):
    classes = ["ant", "eel", "cat", "bee", "dog"]
    old, new = old_and_new(tmp_path, config_with(head=head, loss=loss), classes)
    (old_boxes, old_scores), (boxes, scores) = outputs(old), outputs(new)
    torch.testing.assert_close(boxes, old_boxes)
    torch.testing.assert_close(scores[..., [2, 4, 1]], old_scores, rtol=0.01, atol=1e-6)
    assert scores[..., [0, 3]].sum(dim=2).max() <= 0.01


@pytest.mark.parametrize(
    ("loss", "kept"),
    [("multibox", [0, 3, 1]), ("task_aligned", [2, 0])],
    ids=["softmax", "sigmoid"],
)
def test_a_removed_class_leaves_the_others_logits_and_the_background(tmp_path, loss, kept):
    old, new = old_and_new(tmp_path, config_with(loss=loss), ["eel", "cat"])
    torch.testing.assert_close(new(IMAGES).offsets, old(IMAGES).offsets)
    torch.testing.assert_close(new(IMAGES).logits, old(IMAGES).logits[..., kept])


def test_boxes_are_kept_without_a_common_class(tmp_path):
    old, new = old_and_new(tmp_path, tiny(), ["ant"])
    torch.testing.assert_close(outputs(new)[0], outputs(old)[0])
    assert outputs(new)[1].max() <= 0.01


def test_another_loss_gets_each_class_against_the_background(tmp_path):
    old, new = old_and_new(tmp_path, tiny(), OLD, config_with(loss="task_aligned"))
    logits = old(IMAGES).logits
    torch.testing.assert_close(new(IMAGES).logits, logits[..., 1:] - logits[..., :1])


def test_fitted_anchors_come_with_the_weights(tmp_path):
    cells = build_model(tiny(), OLD, (64, 64)).anchor_shapes
    fitted = [[[3 * width, height] for width, height in cell] for cell in cells]
    config = tiny() | {"anchors": tiny()["anchors"] | {"fitted": fitted}}
    old, new = old_and_new(tmp_path, config, ["dog", "ant"], tiny())
    torch.testing.assert_close(outputs(new)[0], outputs(old)[0])


def test_a_classifier_keeps_its_classes(tmp_path):
    config = compose("model=spp_classifier", *TINY[:2])["model"]
    old, new = old_and_new(tmp_path, config, ["eel", "ant", "cat"])
    torch.testing.assert_close(new(IMAGES)[:, [2, 0]], old(IMAGES)[:, [0, 2]])
    assert new(IMAGES).softmax(dim=1)[:, 1].max() <= 0.01
