"""Composed configs, as the command line would make them."""

import hydra
import pytest
import yaml
from omegaconf import OmegaConf

from tests.programs import REPOSITORY

# A network and a data set small enough to train in a second.
TINY = (
    "model.backbone.stem_width=8",
    "model.backbone.stages=[{width:8,depth:1},{width:16,depth:1,stride:2}]",
    "model.neck.layers=[{middle:8,width:16,stride:2,padding:1}]",
    "model.pretrained=false",
    "data.image_size=64",
    "data.batch_size=4",
    "trainer.max_epochs=1",
    "trainer.accelerator=cpu",
    "trainer.precision=32-true",  # the same on every CPU
)
FEW_SHAPES = ("data.shapes.train=9", "data.shapes.val=6", "data.shapes.test=5")


def options(group):
    return sorted(path.stem for path in (REPOSITORY / "configs" / group).glob("*.yaml"))


def slow_unless_basic(entries):
    """Zoo entries as parameters. `make test` takes one of each family."""
    basic = ("ssd_resnet", "ssd_resnet_plus", "spp_classifier")
    return [pytest.param(e, marks=[pytest.mark.slow] * (e not in basic)) for e in entries]


def slow_if_coco(choices):
    """Entries or parts as parameters. The COCO entries have quicker tests of their own."""
    marks = ("_coco", "retina", "ssdlite")
    return [pytest.param(c, marks=[pytest.mark.slow] * any(m in c for m in marks)) for c in choices]


def as_overrides(*arguments):
    """The command line's values, as the Python API takes them."""
    pairs = (argument.replace(":", ": ").partition("=") for argument in arguments)
    return {key: yaml.safe_load(value) for key, _, value in pairs}


def compose(*overrides):
    with hydra.initialize_config_module("fusedet.configs", version_base="1.3"):
        config = hydra.compose("train", [*overrides, "model.name=under_test"])
    return OmegaConf.to_container(config, resolve=True)
