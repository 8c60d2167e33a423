import pytest

from fusedet.config.job import compose_job
from fusedet.config.schema import RunConfig
from fusedet.errors import UserError
from fusedet.settings import checked
from tests.configs import compose, options

CHOICES = [
    f"{group}={option}"
    for group in ("model", "data", "optim", "trainer", "experiment", "logger")
    for option in options(group)
]


@pytest.mark.parametrize("choice", CHOICES)
def test_every_config_composes_and_checks(choice):
    values = compose(choice)
    generated = values["data"]["kind"] == "shapes"
    values["data"]["root"] = None if generated else "somewhere"
    config = checked(RunConfig, values)
    assert config.model["pretrained"] != generated
    side = 128 if generated else 448 if choice == "data=folder" else 300
    assert config.data.image_size == (side, side)


def test_the_tuned_recipe_serves_a_folder_unless_it_is_turned_off():
    def sizes(*overrides):
        values = compose("model=ssd_resnet_plus", "data=folder", "data.root=.", *overrides)
        data = checked(RunConfig, values).data
        return data.image_size, data.training_size

    assert sizes() == ((448, 448), (256, 256))
    assert sizes("data.image_size=640") == ((640, 640), (352, 352))
    assert sizes("recipe=none") == ((300, 300), (300, 300))


def test_a_recipe_goes_with_whatever_inherits_its_model(tmp_path, caplog):
    files = {
        "model/mine.yaml": "defaults: [ssd_resnet_plus]",
        "data/own.yaml": "defaults: [folder]",
        "recipe/voc_mine.yaml": "# @package _global_\ntrainer: {max_epochs: 7}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)

    def recipe(**settings):
        values = compose_job(
            "train", {"model": "mine", "data": "folder"} | settings, tmp_path
        ).values
        return (
            values["model"]["name"],
            values["trainer"]["max_epochs"],
            values["data"]["image_size"],
        )

    assert recipe() == ("mine", 60, 448)
    assert recipe(data="shapes") == ("mine", 12, 128)
    assert recipe(recipe="none") == ("mine", 30, 300)
    assert recipe(data="voc", recipe="voc_mine") == ("mine", 7, 300)
    assert recipe(model="ssd_resnet", recipe="folder_ssd_resnet_plus")[1:] == (60, 448)
    assert recipe(data="own", recipe="folder_ssd_resnet_plus") == ("mine", 60, 448)
    assert not caplog.text
    assert recipe(data="own") == ("mine", 30, 300)
    assert "Add recipe=folder_ssd_resnet_plus" in caplog.text


@pytest.mark.parametrize(("entry", "factor"), [("ssd_resnet_max", 0.05), ("ssd_mobile", 0.3)])
def test_an_entry_has_its_own_variant_of_the_recipe_which_follows_the_data(entry, factor):
    job = compose_job("train", {"model": entry, "data": "folder"})
    values = job.values
    assert values["optim"]["backbone_lr_factor"] == factor
    assert values["data"]["augment"]["whole_objects"]
    assert values["follow_data"]
    assert "trainer.max_epochs" in job.auto


def test_the_ways_to_change_a_recipe(tmp_path):
    files = {
        "experiment/plain.yaml": "defaults: [{override /recipe: null}]",
        "recipe/mine.yaml": "defaults: [folder_ssd_resnet_plus, _self_]\ntrainer: {max_epochs: 7}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(f"# @package _global_\n{text}")

    def recipe(**settings):
        chosen = {"model": "ssd_resnet_plus", "data": "folder"} | settings
        values = compose_job("train", chosen, tmp_path).values
        return values["trainer"]["max_epochs"], values["data"]["image_size"]

    assert recipe(experiment="plain") == (30, 300)
    assert recipe(recipe="mine") == (7, 448)
    with pytest.raises(UserError, match="recipe=mien does not exist"):
        recipe(recipe="mien")


def test_a_dict_sets_only_its_own_keys():
    settings = {
        "trainer": {"devices": 2},
        "data": {"augment": {"flip": 0}, "merge": {"a.b": ["c"]}},
    }
    job = compose_job("train", settings)
    assert job.overrides == {
        "trainer.devices": 2,
        "data.augment.flip": 0,
        "data.merge": {"a.b": ["c"]},
    }
    assert (job.values["trainer"]["max_epochs"], job.values["data"]["image_size"]) == (6, 128)
