"""Anchors, box coding, assignment, losses, decoding and mAP."""

from fusedet.detection.anchors import AnchorSpec
from fusedet.detection.loss import Loss
from fusedet.detection.multibox import MultiBoxLoss
from fusedet.detection.postprocess import Postprocess
from fusedet.detection.structures import Detections, FeatureMap, Predictions, Targets, Truth
from fusedet.detection.task_aligned import TaskAlignedLoss

__all__ = [
    "AnchorSpec",
    "Detections",
    "FeatureMap",
    "Loss",
    "MultiBoxLoss",
    "Postprocess",
    "Predictions",
    "Targets",
    "TaskAlignedLoss",
    "Truth",
]
