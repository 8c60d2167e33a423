"""The parts of a model, and how a config puts them together."""

from fusedet.models.backbone import Backbone
from fusedet.models.blocks import Block
from fusedet.models.build import build_classifier, build_detector
from fusedet.models.classifier import Classifier, ClassifierHead, SPPClassifierHead
from fusedet.models.detector import Detector
from fusedet.models.heads import ConvHead, Head, HeadShape, SeparableHead, SPPHead
from fusedet.models.necks import ExtraLayers, FeaturePyramid, Neck
from fusedet.models.pretrained import load_pretrained

__all__ = [
    "Backbone",
    "Block",
    "Classifier",
    "ClassifierHead",
    "ConvHead",
    "Detector",
    "ExtraLayers",
    "FeaturePyramid",
    "Head",
    "HeadShape",
    "Neck",
    "SPPClassifierHead",
    "SPPHead",
    "SeparableHead",
    "build_classifier",
    "build_detector",
    "load_pretrained",
]
