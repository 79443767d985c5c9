"""Hugging Face checkpoints in and out."""

from rlhfjax.hub.export import export_adapter, export_model
from rlhfjax.hub.load import Pretrained, load_classifier, load_policy

__all__ = ["Pretrained", "export_adapter", "export_model", "load_classifier", "load_policy"]
