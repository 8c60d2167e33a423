"""`teacher=ENTRY` and `data.unlabelled`."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import fusedet as api
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.commands import train as command
from fusedet.config.job import compose_job, teacher_job
from fusedet.config.resolve import resolve
from fusedet.data.shapes import Shapes
from fusedet.data.split_record import ImageKey
from fusedet.errors import UserError
from fusedet.training.distillation import labelled_by
from tests.configs import FEW_SHAPES, TINY, as_overrides
from tests.deploy.checkpoints import TRAINED

SMALL = as_overrides(*TINY, *FEW_SHAPES)


def resolved(**settings):
    return resolve(compose_job("train", settings | {"data.image_size": 64}))


@pytest.fixture
def folders(tmp_path):
    """A labelled folder, and one of 6 other images."""
    shapes = shutil.copytree(Shapes(train=8, val=4, test=6, seed=5).folder(), tmp_path / "shapes")
    (unlabelled := tmp_path / "unlabelled").mkdir()
    for image in images_in(shapes / "test"):
        shutil.copy(image, unlabelled)
    shutil.rmtree(shapes / "test")
    return {"data": "folder", "data.root": shapes, "data.unlabelled": unlabelled}


def images_in(folder):
    return sorted(path for path in folder.rglob("*") if path.suffix in (".jpg", ".png"))


def test_no_validation_image_or_near_copy_is_taught_on(folders):
    shapes, unlabelled = folders["data.root"], folders["data.unlabelled"]
    new = images_in(unlabelled)
    exact, resized, mirrored, _ = images_in(shapes / "val")
    shutil.copy(exact, unlabelled / f"a{exact.suffix}")
    Image.open(resized).resize((100, 100)).save(unlabelled / "b.jpg", quality=70)
    Image.open(mirrored).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(unlabelled / "c.png")
    shutil.copy(trained_on := images_in(shapes / "train")[0], unlabelled / f"d{trained_on.suffix}")
    (unlabelled / "e.jpg").write_text("not an image")
    data = resolved(teacher="ssd_mobile", **folders)[1]
    assert [record.path for record in data.unlabelled] == new
    assert {*map(ImageKey.of, data.unlabelled)} < set(data.record.images["train"])


def test_the_teachers_boxes_become_the_labels_by_class_name(folders):
    data = resolved(teacher=str(TRAINED), **folders)[1]
    classes = data.classes[::-1]
    labelled = labelled_by(str(TRAINED), data.unlabelled, classes, torch.device("cpu"))
    found = api.load(TRAINED).predict(folders["data.unlabelled"])
    assert any(result.names for result in found)
    for record, result in zip(labelled, found, strict=True):
        assert [classes[label] for label in record.truth.labels] == result.names
        assert record.truth.boxes == pytest.approx(result.boxes.numpy())


def test_an_unlabelled_file_of_several_pages_is_labelled_on_the_page_that_trains(folders):
    first, second, *_ = map(Image.open, images_in(folders["data.unlabelled"]))
    first = first.transpose(Image.Transpose.ROTATE_90)
    first.save(folders["data.unlabelled"] / "pages.tif", save_all=True, append_images=[second])
    data = resolved(teacher=str(TRAINED), **folders)[1]
    records = [record for record in data.unlabelled if record.path.name == "pages.tif"]
    (labelled,) = labelled_by(str(TRAINED), records, data.classes, torch.device("cpu"))
    expected = api.load(TRAINED).predict(first)
    assert expected
    assert labelled.truth.boxes == pytest.approx(expected.boxes.numpy(), abs=1e-3)


def test_unlabelled_images_among_the_labelled_are_no_backgrounds(tmp_path):
    for index, image in enumerate(images_in(Shapes(train=12, val=1, test=1).folder() / "train")):
        shutil.copy(image, tmp_path / f"{index}{image.suffix}")
        if index < 8:
            (tmp_path / f"{index}.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    (tmp_path / "classes.txt").write_text("thing\n")
    keys = {"data": "folder", "data.root": tmp_path, "data.unlabelled": tmp_path}
    data = resolved(teacher="ssd_mobile", **keys)[1]
    assert [len(truth.labels) for truth in data.truths] == [1] * 8
    assert {record.path.stem for record in data.unlabelled} == {"8", "9", "10", "11"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher": None}, "data.unlabelled needs a teacher"),
        ({"data.unlabelled": "nowhere"}, "data.unlabelled: .*nowhere is not a folder"),
        ({"data.unlabelled": "shapes/val"}, "no image to learn from, only 4 that are repeated"),
        ({"teacher": "spp_classifier"}, "teacher=spp_classifier is a classifier"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(folders, changes, message):
    keys = as_overrides(*TINY) | folders | {"teacher": "ssd_mobile", "recipe": "none"} | changes
    with pytest.raises(UserError, match=message):
        api.train(run_dir="run", overrides=keys)
    assert not Path("run").exists()


@pytest.mark.parametrize(("students", "teachers"), [(3, 3), (500, 100)])
def test_the_teacher_has_the_students_data_and_its_own_recipe(folders, students, teachers):
    keys = {"model": "ssd_mobile", "trainer.max_epochs": students, "data.augment.flip": 0}
    student = resolved(**folders, **keys)[0]
    teacher = resolve(teacher_job("ssd_resnet_max", student.stored({})))[0]
    assert teacher.data.model_dump() == student.data.model_dump()
    assert (teacher.trainer.max_epochs, teacher.optim.backbone_lr_factor) == (teachers, 0.05)


@pytest.mark.slow
def test_one_command_trains_both_and_resumes_within_the_teacher(monkeypatch, capsys):
    keys, fit = SMALL | {"teacher": "ssd_mobile", "trainer.max_epochs": 2}, command.loop.fit
    whole = api.train(run_dir="whole", overrides=keys)

    def stopped(trainer, task, loaders, checkpoints, callbacks, *others):
        fit(trainer, task, loaders, checkpoints, [StopInSecondEpoch(), *callbacks], *others)

    class StopInSecondEpoch(command.lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.current_epoch == 1:
                raise UserError("stopped")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="stopped"):  # noqa: PT012
        patch.setattr(command.loop, "fit", stopped)
        api.train(run_dir="run", overrides=keys)
    assert "".join(capsys.readouterr()).count("resume=run\n") == 1
    assert read_checkpoint(Path("run/teacher/checkpoints/last.ckpt")).finished_epochs == 1
    resumed = api.train(resume="run")
    student, teacher = read_checkpoint(resumed.best), read_checkpoint(Path("run/teacher"))
    assert teacher.config["model"]["name"] == "ssd_mobile"
    assert teacher.split.labels == student.split.labels
    torch.testing.assert_close(student.weights, read_checkpoint(whole.best).weights)
    with pytest.raises(UserError, match="holds a run of ssd_mobile"):
        api.train(resume="run", overrides={"teacher": "ssd_resnet"})


@pytest.mark.slow
def test_a_run_trains_on_the_unlabelled_images_and_resumes(folders):
    keys = as_overrides(*TINY) | folders | {"teacher": TRAINED, "recipe": "none"}
    run = api.train(run_dir="run", overrides=keys)
    api.train(resume="run", epochs=2)
    assert read_checkpoint(run.best.with_name("last.ckpt")).finished_steps == 2 * 4  # of 14 images
    assert api.evaluate("run")["images"] == 4


@pytest.mark.slow
def test_each_fold_has_a_teacher_of_its_own():
    api.train(run_dir="run", overrides=SMALL | {"teacher": "ssd_mobile", "folds": 2})
    folds = [Path("run", f"fold_{number}") for number in (1, 2)]
    labels = [[read_checkpoint(run).split.labels for run in (f, f / "teacher")] for f in folds]
    assert labels[0][0] == labels[0][1] != labels[1][0] == labels[1][1]
