import pytest
import torch

from fusedet.detection import AnchorSpec
from fusedet.detection.anchors import fit_shapes, shape_iou

SHAPES = AnchorSpec().shapes(3, (300, 300))


def test_shapes_move_to_the_boxes_of_their_level_and_the_rest_stay():
    kinds = torch.tensor([[4.0, 4], [6, 30], [30, 7], [12, 12]])
    fitted = fit_shapes(SHAPES, kinds.repeat(50, 1) * (1 + 0.02 * torch.randn(200, 2)))
    assert shape_iou(kinds, torch.tensor(fitted[0])).amax(dim=1).min() > 0.95
    assert fitted[1:] == SHAPES[1:]


@pytest.mark.parametrize("count", [0, 5])
def test_too_few_boxes_change_nothing(count):
    assert fit_shapes(SHAPES, torch.full((count, 2), 9.0)) == SHAPES
