import numpy as np
import pytest
from PIL import Image

from fusedet.metrics.average_precision import coco_metrics
from fusedet.metrics.matching import match_detections
from fusedet.metrics.mistakes import worst_images
from fusedet.metrics.precision_recall import analyse_detections
from fusedet.reports.charts import confusion_chart
from fusedet.reports.mistake_sections import mistake_sections
from fusedet.reports.photos import Box, Photo, drawn
from tests.detection.test_mistakes import CAT, at, image


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("classes", [["cat"], [r"$\nonsense{$", "_x", "猫\n\x1b", "long " * 40]])
def test_any_name_is_drawn_as_plain_text(tmp_path, classes):
    labels = range(len(classes))
    truth, found = image([(at(n), n, "") for n in labels], [(at(n), n, 0.5) for n in labels])
    metrics = coco_metrics([truth], [found], classes)
    mistake_sections(analyse_detections(metrics, [truth], [found]), metrics, pictures=tmp_path)
    for name in ("pr_curves", "confusion_matrix", "errors"):
        assert np.ptp(Image.open(tmp_path / f"{name}.png").convert("RGB"), axis=2).max() > 50


def test_of_very_many_classes_the_matrix_shows_the_confused_ones():
    matrix, names = np.eye(300, dtype=int), [f"c{n}" for n in range(300)]
    matrix[250, 299] = 7
    axes = confusion_chart(matrix, names, names, "").axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()][97:] == ["c97", "c250", "c299"]
    assert [text.get_position() for text in axes.texts if text.get_text() == "7"] == [(99, 98)]


def test_the_worst_images_have_the_most_mistakes():
    missing = [
        match_detections(*image([(at(n), CAT, "") for n in range(k)], [])) for k in (1, 0, 3, 2)
    ]
    assert worst_images(missing) == [2, 3, 0]


def test_no_line_runs_through_a_caption():
    def caption_with(*corners):
        boxes = [Box(np.divide(box, 320), "stingray") for box in corners]
        return drawn(Photo(Image.new("RGB", (320, 320)), boxes=boxes)).crop((100, 87, 140, 99))

    captioned, crossing = [100, 100, 200, 200], [120, 20, 300, 300]
    assert caption_with(crossing, captioned).tobytes() == caption_with(captioned).tobytes()
