"""Giving boxes identities over time, with the package trackers. This needs the extra `track`."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedet.detection.structures import Detections
from fusedet.errors import UserError, first_line

try:
    import supervision
    from trackers import BIoU, OCSORTTracker
except ModuleNotFoundError as error:
    raise UserError(f"track needs the package {error.name}. Run: pip install '.[track]'") from error
except ImportError as error:  # OpenCV's usual build wants a screen's libraries.
    raise UserError(
        f"track cannot load the package trackers ({first_line(error)}). On a server, run: "
        "pip uninstall opencv-python && pip install opencv-python-headless"
    ) from error

NO_ID = -1

# A false box seldom comes back this often.
_MATCHES_TO_CONFIRM = 3
_SECONDS_UNSEEN = 1.0
# Boxes are compared as this much wider, so that small or fast ones still overlap their last place.
_BUFFER, _LEAST_IOU = 0.5, 0.1


class Tracker:
    """OC-SORT over all classes at once, so that an object keeps its identity if its label flips.

    A box shrinks as its object is covered, which misleads a Kalman filter. Unlike ByteTrack,
    OC-SORT also looks where the object was last seen.

    Args:
        frame_rate: How many frames a second it is usually given.
    """

    def __init__(self, frame_rate: float) -> None:
        unseen = max(_SECONDS_UNSEEN, _MATCHES_TO_CONFIRM / frame_rate)
        self._tracker = OCSORTTracker(
            lost_track_buffer=round(30 * unseen),  # It counts thirtieths of a second.
            frame_rate=frame_rate,
            minimum_consecutive_frames=1,  # More would hide an identity after each missed frame.
            minimum_iou_threshold=_LEAST_IOU,
            high_conf_det_threshold=0,
            iou=BIoU(_BUFFER),
        )
        self._longest_step, self._time, self._clock = unseen / _MATCHES_TO_CONFIRM, 0.0, 0.0
        self._matches: Counter[int] = Counter()
        self._votes: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        """For each confirmed track that is alive, the sum of each label's scores."""
        self._ended: Counter[int] = Counter()

    def update(self, found: Detections, time: float) -> Tensor:
        """Each box's identity in the frame at this time, or `NO_ID`."""
        boxes, scores, labels = (column.numpy() for column in found)
        # Where frames are dropped, the tracks would otherwise all expire between two.
        self._clock, self._time = self._clock + min(time - self._time, self._longest_step), time
        # It gives the boxes back in another order, so their rows go along as their classes.
        given = supervision.Detections(boxes, confidence=scores, class_id=np.arange(len(scores)))
        tracked: Any = self._tracker.update(given, timestamp=self._clock)
        ids = np.full(len(scores), NO_ID)
        for row, track in zip(tracked.class_id, tracked.tracker_id.tolist(), strict=True):
            self._matches[track] += track != NO_ID
            if self._matches[track] >= _MATCHES_TO_CONFIRM:
                ids[row] = track
                self._votes[track][int(labels[row])] += float(scores[row])
        alive = np.asarray(self._tracker.tracked_objects.tracker_id).tolist()
        for ended in self._matches.keys() - alive:
            if self._matches.pop(ended) >= _MATCHES_TO_CONFIRM:
                self._ended[_winner(self._votes.pop(ended))] += 1
        return torch.from_numpy(ids)

    def counts(self) -> Counter[int]:
        """The number of identities so far, by the label that each scored most for."""
        return self._ended + Counter(map(_winner, self._votes.values()))


def _winner(votes: dict[int, float]) -> int:
    return max(votes, key=votes.__getitem__)
