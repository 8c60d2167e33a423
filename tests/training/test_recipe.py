"""A recipe's settings follow the data."""

import functools
from pathlib import Path

import numpy as np
import pytest
import yaml

import fusedet
from fusedet.config.job import compose_job
from fusedet.config.recipe import follow_data, warn_of_clashes
from fusedet.config.resolve import resolve
from fusedet.config.schema import RunConfig
from fusedet.data import DetectionData, Record
from fusedet.data.survey import look_alikes, share_cut
from fusedet.detection import GroundTruth
from fusedet.models.build import build_model
from fusedet.settings import checked
from tests.data.files import image, voc_xml, write
from tests.data.test_more_data import folder, numbered


@pytest.fixture(scope="module")
def recipe():
    return config_of()


@functools.cache
def job_of(**settings):
    usual = {"model": "ssd_resnet_plus", "data": "folder", "data.root": "."}
    return compose_job("train", usual | settings)


def config_of(**settings):
    return checked(RunConfig, job_of(**settings).values)


def generated(box, images=448, size=(1000, 1000), classes=("a",)):
    """Images of (height, width), each with one box of (width, height) at a random place."""
    corners = np.random.default_rng(0).uniform(0, np.subtract(size[::-1], box), (images, 1, 2))
    others = (np.zeros(1, int), np.ones(1), np.zeros(1, bool), np.zeros(1, bool))
    truths = (GroundTruth(np.hstack((corner, corner + box)), *others) for corner in corners)
    return DetectionData("", list(classes), {"train": [Record(Path(), *size, t) for t in truths]})


def chosen(data, fine_tunes=False, **settings):
    return follow_data(config_of(**settings), job_of(**settings).auto, data, fine_tunes)


def cut(config, data):
    return share_cut(data.splits["train"], config.data.framing, config.data.augment)


@pytest.mark.parametrize("box", [(700, 700), (800, 12)], ids=["huge", "long"])
def test_large_objects_are_shown_whole_and_a_setting_that_cuts_them_gets_a_warning(
    recipe, caplog, box
):
    data, fixed = generated(box), recipe.replaced({"data.augment.whole_objects": False})
    fitted = chosen(data)
    assert cut(fitted, data) <= 0.35 < 0.8 < cut(fixed, data)
    assert fitted.data.augment.patch == 1
    warn_of_clashes(fitted.data, data)
    assert "Warning" not in caplog.text
    warn_of_clashes(fixed.data, data)
    assert "of the objects, so the model learns to box their parts" in caplog.text
    warn_of_clashes(recipe.data, data)
    assert f"cuts or shrinks {cut(fixed, data):.0%} of the objects" in caplog.text


def test_the_size_follows_the_objects_as_far_as_the_images_have_pixels(recipe):
    def size(*arguments, **settings):
        return chosen(generated(*arguments, **settings)).data.image_size

    assert size((25, 25)) == (448, 448)
    assert size((5, 5)) == (896, 896)
    assert size((500, 500)) == (320, 320)
    assert size((2, 2), size=(256, 256)) == (320, 320)
    assert size((25, 25), size=(500, 2000)) == (224, 896)


def test_small_objects_keep_the_recipes_patches(recipe):
    assert chosen(generated((25, 25))).data == recipe.data


@pytest.mark.parametrize(
    ("box", "strides"), [((400, 6), [8, 16, 32]), ((6, 6), [4, 8, 16, 32])], ids=["thin", "tiny"]
)
def test_thin_boxes_are_widened_and_tiny_ones_get_a_finer_level(recipe, box, strides):
    model = build_model(chosen(generated(box)).model, ["a"], (128, 128))
    assert [level.stride for level in model.neck.levels] == strides
    assert model.loss.anchor_assigner.min_side == 0.25


def test_a_finer_level_halves_the_batch_of_a_large_input():
    def batch(**settings):
        return chosen(generated((6, 6)), **settings).data.batch_size

    assert batch() == 4
    assert batch(**{"data.image_size": 512}) == 8
    assert batch(**{"model.neck.first_stride": 8}) == 8
    assert batch(**{"model.neck.first_stride": 4}) == 4
    assert batch(**{"model.neck.first_stride": 4}, fine_tunes=True) == 4
    assert batch(**{"data.batch_size": 8}) == 8


@pytest.mark.parametrize("box", [(40, 40), (700, 700)])
def test_thicker_boxes_leave_the_model_as_it_is(recipe, box):
    assert chosen(generated(box)).model == recipe.model


@pytest.mark.parametrize(
    "setting",
    [
        {"model.neck.first_stride": 8},
        {"model.neck.max_levels": 3},
        {"model.anchors.fitted": (((8, 8),),) * 3},
        {"fine_tunes": True},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_levels_that_were_chosen_or_trained_stay(recipe, setting):
    model = chosen(generated((6, 6)), **setting).model
    assert (model["neck"], model["loss"]["min_side"]) == (recipe.model["neck"], 0.25)


@pytest.mark.parametrize("part", ["model/loss=multibox", "model/assigner=max_iou"])
def test_another_assigner_is_not_said_to_widen_them(caplog, part):
    settings = dict([part.split("=")])
    with caplog.at_level("INFO", "fusedet"):
        assert (
            chosen(generated((6, 6)), **settings).model["loss"]
            == config_of(**settings).model["loss"]
        )
    assert "model.neck.first_stride=4" in caplog.text
    assert "min_side" not in caplog.text


def test_more_images_get_fewer_epochs(recipe):
    usual = recipe.trainer.max_epochs
    lengths = [chosen(generated((25, 25), n)).trainer.max_epochs for n in (9, 448, 1792)]
    assert lengths == [2 * usual, usual, usual // 2]


def test_what_the_user_set_stays_even_if_it_is_the_recipes_own_value(recipe, tmp_path):
    data, usual = generated((700, 700), 50), recipe.trainer.max_epochs
    config = chosen(data, **{"data.image_size": 640, "trainer.max_epochs": usual})
    assert (config.data.image_size, config.trainer.max_epochs) == ((640, 640), usual)
    assert config.data.augment.patch == 1
    write(tmp_path / "own.yaml", "defaults: [ssd_resnet_plus, _self_]\nneck: {first_stride: 8}")
    own = chosen(generated((6, 6)), model=tmp_path / "own.yaml")
    assert own.model["neck"] == recipe.model["neck"]


def test_follow_data_false_keeps_the_recipes_values(tmp_path):
    root = folder(tmp_path, "voc", numbered("a", 5))
    config = resolve(job_of(**{"data.root": root, "follow_data": False}))[0]
    assert (config.data.image_size, config.data.augment.patch) == ((448, 448), 0.57)
    assert (config.data.augment.scale, config.trainer.max_epochs) == ((0.8, 2.0), 60)


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        ("turn_l turn_r stop", {"flip": [["turn_l", "turn_r"]]}),
        ("LeftHand RightHand", {"flip": [["LeftHand", "RightHand"]]}),
        ("左转 右转 直行", {"flip": [["左转", "右转"]]}),
        ("thumb-UP thumb-down", {"vertical_flip": [["thumb-UP", "thumb-down"]]}),
        ("red_light green_light light", {"hue": [["red_light", "green_light"]]}),
        ("left_lane right_turn black-pawn white-pawn", {}),
        ("A L R", {}),
    ],
)
def test_look_alikes(classes, expected):
    assert look_alikes(classes.split()) == expected


def test_look_alikes_turn_their_augmentation_off_or_get_a_warning(recipe, caplog):
    data = generated((25, 25), classes=("left", "right", "red", "green"))
    config = chosen(data, **{"data.augment.flip": 0.5})
    assert (config.data.augment.flip, config.data.augment.hue) == (0.5, 0.01)
    warn_of_clashes(config.data, data)
    (warning,) = (r.getMessage() for r in caplog.records if r.levelname == "WARNING")
    assert "flip=0.5 can confuse the classes left, right. Set data.augment.flip=0.0" in warning
    assert chosen(data).data.augment.flip == 0


def test_a_run_prints_and_stores_its_choice(tmp_path):
    for index in range(5):
        path = image(tmp_path / "data" / f"{index}.png", (64, 64), (index, 0, 0))
        write(path.with_suffix(".xml"), voc_xml([("a", (4, 4, 60, 60))], (64, 64)))
    small = {"model.pretrained": False, "model.backbone.stem_width": 8, "trainer.max_steps": 1}
    small["model.backbone.stages"] = [{"width": 8, "depth": 1, "stride": 2}]
    small["data.augment.rotate"] = 10
    run = fusedet.train("ssd_resnet_plus", tmp_path / "data", None, tmp_path / "r", overrides=small)
    stored = yaml.safe_load((run.dir / "config.yaml").read_text())
    assert (stored["data"]["image_size"], stored["data"]["augment"]["patch"]) == (64, 1)
    assert stored["follow_data"] is False
    assert "data.image_size=64 data.augment.patch=1.0" in (run.dir / "log.txt").read_text()


def test_large_images_of_small_objects_are_tiled_unless_the_user_says_no(recipe, caplog):
    data = generated((30, 30), size=(3000, 4000))
    config = chosen(data).data
    assert (config.tile, config.image_size) == (True, (448, 448))
    warn_of_clashes(config, data)
    assert "Warning" not in caplog.text
    assert not chosen(generated((300, 300), size=(3000, 4000))).data.tile
    refused = chosen(data, **{"data.tile": False}).data
    warn_of_clashes(refused, data)
    assert "832x832 px leaves 100% of the objects under 10 px. Set data.tile=true" in caplog.text


@pytest.mark.parametrize("entry", ["ssd_resnet", "ssd_resnet34", "ssd_resnet_spp", "ssd_resnet_dw"])
def test_classic_ssd_leaves_out_the_levels_that_its_patches_are_too_small_for(entry):
    config = chosen(generated((25, 25)), model=entry)
    assert (config.data.training_size, config.model["neck"]["max_levels"]) == ((288, 288), 4)
    assert config.model["anchors"]["fit"]
    assert config.data.augment.mosaic
    assert config.optim.ema


@pytest.mark.parametrize("fixed", [{"fine_tunes": True}, {"model.neck.max_levels": 6}])
def test_classic_ssd_whose_levels_are_given_trains_on_whole_images(fixed):
    config = chosen(generated((25, 25)), model="ssd_resnet", **fixed)
    assert (config.data.augment.patch, config.model["neck"]["max_levels"]) == (1, 6)


def test_mlperfs_recipe_is_the_same_on_a_folder():
    on_coco = compose_job("train", {"experiment": "mlperf_coco"}).values
    on_folder = compose_job("train", {"experiment": "mlperf_coco", "data": "folder"}).values
    assert [on_folder[key] == on_coco[key] for key in ("model", "optim", "trainer")] == [True] * 3
