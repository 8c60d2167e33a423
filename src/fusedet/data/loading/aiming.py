"""Moving a patch or a mosaic's tile so that it shows objects whole."""

from dataclasses import replace

import numpy as np

from fusedet.data.loading.augmentation import Array, area, centres_inside, shared_area
from fusedet.data.loading.framing import Frame

_TRIALS = 16
# The object fills at most this share of the view, unless that takes more than this much zoom.
_MOST_FILLED, _MOST_ZOOM_OUT = 0.9, 2.5
# An object is cut if the share of its area that shows is between these.
_HIDDEN, _WHOLE = 0.1, 0.9


def aim_at_object(rng: np.random.Generator, frame: Frame, boxes: Array, within: Array) -> Frame:
    """Moves a frame until its region shows an object `within` a window whole, and cuts few others.

    A cut object's box is loose around the part that shows, which teaches sloppy edges.
    """
    near = boxes[centres_inside(boxes, within)]
    if not len(near):
        return frame
    box_start, box_end = rng.choice(near).reshape(2, 2)
    start, end = frame.region.reshape(2, 2)
    extent = frame.window[2:] - frame.window[:2]
    filled = (box_end - box_start) / (extent * (end - start))
    extent = extent * np.clip(filled.max() / _MOST_FILLED, 1, _MOST_ZOOM_OUT)
    view = extent * (end - start)
    corners = box_start + rng.random((_TRIALS, 2)) * (box_end - box_start - view)
    # A view lies within the image, or else around it.
    corners = corners.clip(np.minimum(0, 1 - view), np.maximum(0, 1 - view))
    shown = shared_area(boxes, np.hstack((corners, corners + view))[:, None]) / area(boxes)
    whole, cut = (shown >= _WHOLE).sum(axis=1), ((shown > _HIDDEN) & (shown < _WHOLE)).sum(axis=1)
    origin = corners[(whole - 2 * cut).argmax()] - np.where(frame.mirrored, 1 - end, start) * extent
    return replace(frame, window=np.concatenate((origin, origin + extent)))
