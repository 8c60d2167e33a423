"""Using a trained model: prediction and export. None of it needs Lightning or Hydra."""

from fusedet.deploy.predictor import Classification, Predictor, load

__all__ = ["Classification", "Predictor", "load"]
