"""Recognises a model's weights by their contents, on disk and in memory. `docs/weights.md` describes the rules."""

from kvferry.engines.common.weights.checkpoint import Checkpoint, model_label
from kvferry.engines.common.weights.fingerprints import UNREADABLE, model_tensors
from kvferry.engines.common.weights.provenance import LoadStart
from kvferry.engines.common.weights.tracker import RankWeights, WeightTracker, weights_identity

__all__ = [
    "UNREADABLE",
    "Checkpoint",
    "LoadStart",
    "RankWeights",
    "WeightTracker",
    "model_label",
    "model_tensors",
    "weights_identity",
]
