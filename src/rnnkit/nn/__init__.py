"""Layers for PyTorch."""

from rnnkit.nn.adamw import AdamW
from rnnkit.nn.bags import embedding_bag
from rnnkit.nn.crf import CRF, Decoded
from rnnkit.nn.dense import Linear, linear
from rnnkit.nn.losses import cross_entropy
from rnnkit.nn.ragged import Ragged

__all__ = ["CRF", "AdamW", "Decoded", "Linear", "Ragged", "cross_entropy", "embedding_bag", "linear"]
