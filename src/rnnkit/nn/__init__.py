"""PyTorch layers and functions that run on compiled CPU kernels: RNNs, a CRF, attention, losses and an optimizer."""

from rnnkit.nn.adamw import AdamW
from rnnkit.nn.attention import attend, attention_weights
from rnnkit.nn.bags import embedding_bag
from rnnkit.nn.beam import beam_search
from rnnkit.nn.conversion import accelerate
from rnnkit.nn.crf import CRF, Decoded
from rnnkit.nn.dense import Linear, linear
from rnnkit.nn.dropins import GRU, LSTM, RNN
from rnnkit.nn.execution import NotCompiledError, NotCompiledWarning
from rnnkit.nn.frozen import Frozen
from rnnkit.nn.losses import cross_entropy
from rnnkit.nn.noise import dropout
from rnnkit.nn.pooling import max_pool
from rnnkit.nn.ragged import Ragged
from rnnkit.nn.recurrent import Recording, Recurrent
from rnnkit.nn.scanning import scan

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "RNN",
    "AdamW",
    "Decoded",
    "Frozen",
    "Linear",
    "NotCompiledError",
    "NotCompiledWarning",
    "Ragged",
    "Recording",
    "Recurrent",
    "accelerate",
    "attend",
    "attention_weights",
    "beam_search",
    "cross_entropy",
    "dropout",
    "embedding_bag",
    "linear",
    "max_pool",
    "scan",
]
