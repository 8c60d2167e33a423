"""The parts of a detector, and how a config puts them together."""

from fusedet.models.backbone import Backbone
from fusedet.models.build import build_detector
from fusedet.models.detector import Detector
from fusedet.models.heads import ConvHead, Head
from fusedet.models.necks import ExtraLayers, Neck
from fusedet.models.pretrained import load_pretrained

__all__ = [
    "Backbone",
    "ConvHead",
    "Detector",
    "ExtraLayers",
    "Head",
    "Neck",
    "build_detector",
    "load_pretrained",
]
