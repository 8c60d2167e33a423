"""Anchors, box coders, assigners, losses and post-processing."""

from fusedet.detection.anchors import AnchorSpec
from fusedet.detection.assigners import Assigner, Assignment, MaxIoUAssigner, TaskAlignedAssigner
from fusedet.detection.coders import BoxCoder, DistanceBoxCoder, SSDBoxCoder
from fusedet.detection.loss import Loss
from fusedet.detection.multibox import MultiBoxLoss
from fusedet.detection.postprocess import ClassAgnosticNMS, Postprocess
from fusedet.detection.structures import (
    Detections,
    FeatureMap,
    GroundTruth,
    Predictions,
    Targets,
)
from fusedet.detection.task_aligned import TaskAlignedLoss

__all__ = [
    "AnchorSpec",
    "Assigner",
    "Assignment",
    "BoxCoder",
    "ClassAgnosticNMS",
    "Detections",
    "DistanceBoxCoder",
    "FeatureMap",
    "GroundTruth",
    "Loss",
    "MaxIoUAssigner",
    "MultiBoxLoss",
    "Postprocess",
    "Predictions",
    "SSDBoxCoder",
    "Targets",
    "TaskAlignedAssigner",
    "TaskAlignedLoss",
]
