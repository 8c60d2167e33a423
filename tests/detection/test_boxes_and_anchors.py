import itertools
import math

import pytest
import torch
import torchvision
from torch.testing import assert_close

from fusedet.detection import AnchorSpec, boxes
from fusedet.detection.anchors import tile_anchors


def random_boxes(count):
    corner = 100 * torch.rand(count, 2)
    return torch.cat((corner, corner + 1 + 60 * torch.rand(count, 2)), dim=1)


def test_iou_agrees_with_torchvision():
    a, b = random_boxes(20), random_boxes(30)
    assert_close(boxes.iou(a[:, None], b), torchvision.ops.box_iou(a, b))


def test_offsets_use_ssds_variances_and_decode_back():
    anchor, box = torch.tensor([[50.0, 50, 20, 40]]), torch.tensor([[32.0, 26, 72, 66]])
    offsets = boxes.encode(box, anchor)
    assert_close(offsets, torch.tensor([[1, -1, math.log(2) / 0.2, 0]]))
    assert_close(boxes.decode(offsets, anchor), box)


def test_decoding_is_float32_and_finite_for_any_offsets():
    decoded = boxes.decode(torch.full((1, 4), 6e4).half(), torch.tensor([[50.0, 50, 20, 40]]))
    assert decoded.dtype == torch.float32
    assert decoded.isfinite().all()


def test_the_anchors_at_300_px_are_mlperfs():
    scales, expected = [21, 45, 99, 153, 207, 261, 315], []
    sides, steps = [38, 19, 10, 5, 3, 1], [8, 16, 32, 64, 100, 300]
    for level, ratios in enumerate([[2], [2, 3], [2, 3], [2, 3], [2], [2]]):
        s = scales[level]
        shapes = [(s, s), (math.sqrt(s * scales[level + 1]),) * 2]
        for r in map(math.sqrt, ratios):
            shapes += [(s * r, s / r), (s / r, s * r)]
        for row, column, shape in itertools.product(
            range(sides[level]), range(sides[level]), shapes
        ):
            expected.append([(column + 0.5) * steps[level], (row + 0.5) * steps[level], *shape])
    shapes = AnchorSpec().shapes(6, (300, 300))
    anchors = tile_anchors(shapes, [(s, s) for s in sides], [8, 16, 32, 64, None, None], (300, 300))
    assert_close(anchors, torch.tensor(expected).clamp(max=300))


@pytest.mark.parametrize("side", [128, 512, 1024])
def test_scales_span_from_the_same_smallest_to_the_image(side):
    shapes = AnchorSpec().shapes(6, (side, side))
    assert shapes[0][0] == (21, 21)
    assert 0.85 * side < shapes[-1][1][0] < 1.05 * side


def test_a_wide_image_keeps_x_and_y_apart():
    anchors = tile_anchors([[(500, 500)]], [(1, 2)], [None], (100, 400))
    assert anchors.tolist() == [[100, 50, 400, 100], [300, 50, 400, 100]]
