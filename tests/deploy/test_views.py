import pytest
import torch
import torch.nn.functional as F

import fusedet
from fusedet.detection.coders import DistanceBoxCoder
from fusedet.detection.views import View
from fusedet.errors import UserError
from fusedet.models.build import takes_size
from tests.configs import TINY
from tests.deploy.checkpoints import TINY_CLASSIFIER, TRAINED, edited, untrained


@pytest.mark.parametrize("coder", [None, DistanceBoxCoder()], ids=["ssd", "distance"])
@pytest.mark.parametrize("mirrored", [False, True])
@torch.no_grad()
def test_a_views_boxes_come_back_in_the_images_own_pixels(coder, mirrored):
    model, images = fusedet.load(TRAINED).model, torch.randn(2, 3, 64, 128)
    model.loss.offset_coder = coder or model.loss.offset_coder
    larger = F.interpolate(images, (96, 160), mode="bilinear")
    own = model.boxes_and_scores(model(images))
    boxes, scores = model.boxes_and_scores(model(larger.flip(3) if mirrored else larger))
    if mirrored:
        boxes[..., ::2] = 160 - boxes[..., [2, 0]]
    boxes *= torch.tensor([128 / 160, 64 / 96]).repeat(2)
    model.views = [View(), View(1.25, mirrored)]
    found = model.boxes_and_scores(model(images))
    torch.testing.assert_close(found[0], torch.cat((own[0], boxes), 1), atol=1e-3, rtol=1e-5)
    torch.testing.assert_close(found[1], torch.cat((own[1], scores), 1))


def test_a_model_that_trained_without_flips_sees_no_mirrored_view(tmp_path):
    assert [view.mirrored for view in fusedet.load(TRAINED, tta=True).model.views] == [0, 1, 1]
    unflipped = fusedet.load(edited(tmp_path / "a.ckpt", augment={"flip": 0.0}), tta=True)
    assert unflipped.model.views == [View(), View(0.75), View(1.25)]


def test_a_view_keeps_its_size_where_the_layers_need_it(tmp_path):
    unpadded = "{middle:8,width:8,stride:1,padding:0}"
    layers = f"model.neck.layers=[{','.join([unpadded] * 7)}]"
    stages = "model.backbone.stages=[{width:8,depth:1},{width:8,depth:1,stride:2}]"
    anchors = ("model.anchors.scales=[1,2,3,4,5,6,7,8,9]", f"model.anchors.ratios={[[2]] * 8}")
    keys = (*TINY, stages, layers, *anchors, "model.neck.max_levels=8")
    model = fusedet.load(untrained(tmp_path / "a.ckpt", *keys, size=(128, 128)), tta=True).model
    assert not takes_size(model, (96, 96))
    assert model.views == [View(), View(1, True), View(1.25, True)]


def test_a_classifier_is_refused(tmp_path):
    with pytest.raises(UserError, match="tta needs a detector's checkpoint"):
        fusedet.load(untrained(tmp_path / "a.ckpt", *TINY_CLASSIFIER), tta=True)
