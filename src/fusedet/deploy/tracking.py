"""Giving boxes identities over time, with the package trackers. This needs the extra `track`."""

from collections import Counter, defaultdict

import numpy as np
import torch
from torch import Tensor

from fusedet.detection.structures import Detections
from fusedet.errors import UserError, first_line

try:
    import supervision
    from trackers import BIoU, ByteTrackTracker
except ModuleNotFoundError as error:
    raise UserError(f"track needs the package {error.name}. Run: pip install '.[track]'") from error
except ImportError as error:  # OpenCV's usual build wants a screen's libraries.
    raise UserError(
        f"track cannot load the package trackers ({first_line(error)}). On a server, run: "
        "pip uninstall opencv-python && pip install opencv-python-headless"
    ) from error

NO_ID = -1

# A false box seldom lasts this many frames.
_FRAMES_TO_CONFIRM = 3
_SECONDS_UNSEEN = 1.0
# Boxes are compared as this much wider, so that small or fast ones still overlap their last place.
_BUFFER = 0.3


class Tracker:
    """ByteTrack over all classes at once, so that an object keeps its identity if its label flips.

    Args:
        score_threshold: A box above it may start a track. A weaker one can only continue one.
        frame_rate: How many frames a second it is usually given.
    """

    def __init__(self, score_threshold: float, frame_rate: float) -> None:
        least = float(np.nextafter(np.float32(score_threshold), np.float32(2)))
        unseen = max(_SECONDS_UNSEEN, _FRAMES_TO_CONFIRM / frame_rate)
        self._tracker = ByteTrackTracker(
            lost_track_buffer=round(30 * unseen),  # It counts thirtieths of a second.
            frame_rate=frame_rate,
            track_activation_threshold=least,
            high_conf_det_threshold=least,
            minimum_consecutive_frames=_FRAMES_TO_CONFIRM,
            iou=BIoU(_BUFFER),
        )
        self._threshold = score_threshold
        self._votes: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        """For each track that is alive, the sum of each label's scores."""
        self._ended: Counter[int] = Counter()

    def update(self, found: Detections, time: float) -> Tensor:
        """Each box's identity in the frame at this time, or `NO_ID`."""
        boxes, scores, labels = (column.numpy() for column in found)
        # It gives the boxes back in another order, so their rows go along as their classes.
        given = supervision.Detections(boxes, confidence=scores, class_id=np.arange(len(scores)))
        tracked = self._tracker.update(given, timestamp=time)
        ids = np.full(len(scores), NO_ID)
        ids[tracked.class_id] = tracked.tracker_id
        for row in np.flatnonzero((ids != NO_ID) & (scores > self._threshold)):
            self._votes[int(ids[row])][int(labels[row])] += float(scores[row])
        alive = np.asarray(self._tracker.tracked_objects.tracker_id).tolist()
        for ended in self._votes.keys() - alive:
            self._ended[_winner(self._votes.pop(ended))] += 1
        return torch.from_numpy(ids)

    def counts(self) -> Counter[int]:
        """The number of identities so far, by the label that each scored most for."""
        return self._ended + Counter(map(_winner, self._votes.values()))


def _winner(votes: dict[int, float]) -> int:
    return max(votes, key=votes.__getitem__)
