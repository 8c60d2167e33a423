import pytest

from fusedet.training.config import TrainConfig, checked
from tests.configs import compose, options

CHOICES = [
    f"{group}={option}"
    for group in ("model", "data", "optim", "trainer", "experiment")
    for option in options(group)
]


@pytest.mark.parametrize("choice", CHOICES)
def test_every_config_composes_and_checks(choice):
    values = compose(choice)
    generated = values["data"]["kind"] == "shapes"
    values["data"]["root"] = None if generated else "somewhere"
    config = checked(TrainConfig, values)
    assert config.model["pretrained"] != generated
    assert config.data.image_size == ((128, 128) if generated else (300, 300))
