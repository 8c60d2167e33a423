import shutil

import pytest
import torch

import fusedet
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.errors import UserError
from fusedet.training.distillation import Teacher, load_teacher
from fusedet.training.feature_matching import LinearFit
from tests.configs import FEW_SHAPES, TINY, as_overrides
from tests.models.test_zoo import SIZE, TARGETS, model_of
from tests.programs import REPOSITORY

TRAINED = REPOSITORY / "tests" / "checkpoints" / "format_2.ckpt"


def test_a_student_with_other_anchors_and_another_loss_learns_from_the_teacher_alone():
    images = torch.randn(4, 3, *SIZE)
    model = model_of("model=ssd_resnet_plus", factor=8)
    for predictor in model.head.predictors:  # Sure of its first class, wherever it looks.
        predictor.bias.data[4] = 3
    teacher, student = Teacher(model, labels=[2, 0, 1]), model_of(factor=8)
    optimizer = torch.optim.Adam(student.head.parameters(), lr=0.03)
    for _ in range(25):
        optimizer.zero_grad()
        teacher.losses(student, images, TARGETS)["teacher"].backward()
        optimizer.step()
    assert student.boxes_and_scores(student(images))[1].argmax(dim=2).eq(1).float().mean() > 0.95


def test_a_copy_of_the_teacher_has_nothing_to_learn():
    model, images = model_of("model=ssd_resnet_plus", factor=8), torch.randn(4, 3, *SIZE)
    for predictor in model.head.predictors:
        predictor.bias.data[4] = 3
    teacher = Teacher(model, [0, 1, 2])
    teacher.take_on(model, SIZE)
    losses = teacher.losses(model, images, TARGETS)
    assert losses.pop("teacher") < 1e-4
    assert losses.pop("features") < 0.1  # which is the ridge's doing
    torch.testing.assert_close(losses, model.losses(images, TARGETS))


def test_a_run_keeps_the_teacher_out_of_its_checkpoint_and_resumes_with_a_moved_one(tmp_path):
    teacher, small = shutil.copy(TRAINED, tmp_path / "t.ckpt"), as_overrides(*TINY, *FEW_SHAPES)
    alone = fusedet.train(run_dir=tmp_path / "alone", overrides=small)
    taught = fusedet.train(run_dir=tmp_path / "taught", overrides=small | {"teacher": teacher})
    first, second = (torch.load(run.best)["state_dict"] for run in (alone, taught))
    assert first.keys() == second.keys()
    assert not torch.equal(*(state["model.backbone.conv1.weight"] for state in (first, second)))
    teacher.unlink()
    with pytest.raises(UserError, match=r"teacher: .*t\.ckpt is not a file"):
        fusedet.train(resume=taught.dir, epochs=2)
    fusedet.train(resume=taught.dir, epochs=2, overrides={"teacher": TRAINED})
    assert read_checkpoint(taught.best.with_name("last.ckpt")).finished_epochs == 2


def test_classes_go_by_name():
    classes = read_checkpoint(TRAINED).classes
    assert load_teacher(str(TRAINED), classes[::-1], [SIZE]).labels.tolist() == [2, 1, 0]
    with pytest.raises(UserError, match=r"teacher: .* lacks the classes \['yak'\]"):
        load_teacher(str(TRAINED), ["yak"], [SIZE])


def misfit_of(own, wanted, confidence):
    return LinearFit(own.shape[1], wanted.shape[1])(own, wanted, confidence)


def test_features_are_matched_up_to_any_1x1_convolution():
    generator = torch.Generator().manual_seed(0)
    own, unrelated = torch.randn(2, 4, 6, 16, 16, generator=generator)
    mixed = torch.einsum("nchw,dc->ndhw", own, torch.randn(9, 6, generator=generator)) + 5
    nowhere = torch.zeros(4, 1, 16, 16)
    # The ridge of 0.1 shrinks independent channels by a part in 11.
    assert misfit_of(own, mixed, nowhere) == pytest.approx(1 / 11**2, abs=0.002)
    assert misfit_of(own, unrelated, nowhere) == pytest.approx(1, abs=0.01)


def test_half_of_the_weight_lies_where_the_teacher_is_confident():
    own, noise = torch.randn(2, 8, 4, 32, 32, generator=torch.Generator().manual_seed(0))
    confidence = torch.zeros(8, 1, 32, 32)
    confidence[..., :8, :8] = 0.9
    wrong_on_objects = torch.where(confidence > 0, noise, own)
    right = 15 / 16 / 2  # the share of the weight on background, and so the correlation
    assert misfit_of(own, wrong_on_objects, confidence) == pytest.approx(1 - right**2, abs=0.03)


def test_noise_with_more_channels_than_cells_explains_next_to_nothing():
    batches = torch.randn(40, 2, 2, 32, 4, 4, generator=torch.Generator().manual_seed(0))
    fit, nowhere = LinearFit(32, 32), torch.zeros(2, 1, 4, 4)
    first, *_, last = (fit(*maps, nowhere) for maps in batches)
    assert first < 0.3 < 0.9 < last


def test_the_teacher_looks_at_its_share_of_a_batch():
    model, seen = model_of("model=ssd_resnet_plus", factor=8), []
    model.neck.register_forward_hook(lambda module, given, levels: seen.append(len(levels[0])))
    Teacher(model, [0, 1, 2], 0.3).losses(model_of(factor=8), torch.randn(4, 3, *SIZE), TARGETS)
    assert seen == [2]
