import pytest
import torch

from fusedet.detection import Postprocess

BOXES = torch.tensor([[[0, 0, 10, 10], [0, 0, 10, 12], [50, 50, 200, 60], [120, 0, 130, 9.0]]])
SCORES = torch.tensor([[[0.9, 0.0], [0.8, 0.7], [0.2, 0.0], [1.0, 0.0]]])


@pytest.mark.parametrize(
    ("settings", "scores"),
    [
        ({}, [0.9, 0.7, 0.2]),
        ({"nms_iou": 0.9}, [0.9, 0.8, 0.7, 0.2]),
        ({"score_threshold": 0.5}, [0.9, 0.7]),
        ({"max_detections": 1}, [0.9]),
        ({"candidates_per_class": 1}, [0.9, 0.7]),
        ({"score_threshold": 1}, []),
    ],
)
def test_each_setting(settings, scores):
    (found,) = Postprocess(**settings)(BOXES, SCORES, (80, 100))
    assert found.scores.tolist() == pytest.approx(scores)


def test_boxes_are_clipped_and_float32_and_images_do_not_mix():
    first, second = Postprocess()(
        BOXES.half().repeat(2, 1, 1), SCORES.half().repeat(2, 1, 1), (80, 100)
    )
    assert first.boxes.dtype == torch.float32
    assert (
        first.boxes.tolist()
        == second.boxes.tolist()
        == [[0, 0, 10, 10], [0, 0, 10, 12], [50, 50, 100, 60]]
    )
    assert first.labels.tolist() == [0, 1, 0]
