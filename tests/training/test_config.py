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


def test_the_tuned_recipe_serves_a_folder_unless_it_is_turned_off():
    def sizes(*overrides):
        values = compose("model=ssd_resnet_plus", "data=folder", "data.root=.", *overrides)
        data = checked(TrainConfig, values).data
        return data.image_size, data.training_size

    assert sizes() == ((448, 448), (256, 256))
    assert sizes("data.image_size=640") == ((640, 640), (352, 352))
    assert sizes("schedule=none") == ((300, 300), (300, 300))
