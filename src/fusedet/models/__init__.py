"""The parts of a model, and how a config puts them together."""

from fusedet.models.backbones.base import BaseBackbone
from fusedet.models.backbones.convnext import ConvNeXt
from fusedet.models.backbones.mobilenet import MobileNet
from fusedet.models.backbones.mobilenet_v3 import MobileNetV3
from fusedet.models.backbones.resnet import ResNet
from fusedet.models.backbones.timm import TimmBackbone
from fusedet.models.blocks import Block
from fusedet.models.build import build_classifier, build_detector
from fusedet.models.classifier import Classifier, ClassifierHead, SPPClassifierHead
from fusedet.models.detector import Detector
from fusedet.models.heads import ConvHead, Head, HeadShape, SeparableHead, SharedHead, SPPHead
from fusedet.models.necks import ExtraLayers, FeaturePyramid, Neck, RetinaPyramid, SeparableLayers
from fusedet.models.path_aggregation import PathAggregation
from fusedet.models.pretrained import load_pretrained
from fusedet.models.twin_heads import RetinaHead, SSDLiteHead
from fusedet.models.weights import WeightsRecord

__all__ = [
    "BaseBackbone",
    "Block",
    "Classifier",
    "ClassifierHead",
    "ConvHead",
    "ConvNeXt",
    "Detector",
    "ExtraLayers",
    "FeaturePyramid",
    "Head",
    "HeadShape",
    "MobileNet",
    "MobileNetV3",
    "Neck",
    "PathAggregation",
    "ResNet",
    "RetinaHead",
    "RetinaPyramid",
    "SPPClassifierHead",
    "SPPHead",
    "SSDLiteHead",
    "SeparableHead",
    "SeparableLayers",
    "SharedHead",
    "TimmBackbone",
    "WeightsRecord",
    "build_classifier",
    "build_detector",
    "load_pretrained",
]
