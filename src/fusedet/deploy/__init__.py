"""Using a trained model: prediction, scoring and export. None of it needs Lightning or Hydra."""

from fusedet.deploy.evaluator import ClassificationEvaluator, DetectionEvaluator
from fusedet.deploy.predictor import Predictor, load
from fusedet.deploy.result import ClassificationResult, DetectionResult
from fusedet.detection.structures import Classification

__all__ = [
    "Classification",
    "ClassificationEvaluator",
    "ClassificationResult",
    "DetectionEvaluator",
    "DetectionResult",
    "Predictor",
    "load",
]
