"""Chooses the encoder for a task's features and the head for the task."""

from collections.abc import Callable
from typing import Any

from torch import nn

from rnnkit.cells import CELLS, Cell
from rnnkit.errors import OptionError
from rnnkit.features.vocabulary import SymbolFeatures
from rnnkit.networks.encoders.symbols import SymbolEncoder
from rnnkit.networks.encoders.text import TextEncoder
from rnnkit.networks.heads.items import LabelHead, ValueHead
from rnnkit.networks.heads.next_token import NextTokenHead
from rnnkit.networks.heads.spans import SpanHead
from rnnkit.networks.heads.tags import TagHead
from rnnkit.networks.network import Network
from rnnkit.networks.parts import Encoder, Head
from rnnkit.nn import Linear, Recurrent
from rnnkit.options import Options
from rnnkit.tasks.base import Task
from rnnkit.tasks.classify import Classify
from rnnkit.tasks.hashed import DIRECT_WIDTH
from rnnkit.tasks.keywords import Keywords
from rnnkit.tasks.lm import LanguageModel
from rnnkit.tasks.regress import Regress
from rnnkit.tasks.tag import Tag

CellFactory = Callable[[int, int], Cell]


def cell_named(name: str) -> CellFactory:
    if name not in CELLS:
        raise OptionError(f"there is no cell {name!r}; the cells are {', '.join(CELLS)}")
    return CELLS[name]


def build(task: Task[Any, Any], options: Options, cell: CellFactory) -> Network:
    encoder = _encoder(task, options)
    size, stack = encoder.output_size, None
    if options.layers:
        stack = Recurrent(
            cell,
            size,
            options.hidden,
            num_layers=options.layers,
            bidirectional=options.bidirectional,
            dropout=options.dropout if options.layers > 1 else 0.0,
            recurrent_dropout=options.recurrent_dropout,
            zoneout=options.zoneout,
        )
        size = stack.output_size
    deep = nn.ModuleList(Linear(size, size) for _ in range(options.deep_output))
    return Network(encoder, stack, deep, _head(task, options, size, encoder), options.dropout)


def _encoder(task: Task[Any, Any], options: Options) -> Encoder:
    if isinstance(task.features, SymbolFeatures):
        return SymbolEncoder(len(task.features.vocabulary), options.embedding)
    direct_width = min(len(task.labels), DIRECT_WIDTH) if isinstance(task, Classify) else 1
    return TextEncoder(task.features, options.embedding, direct_width)


def _head(task: Task[Any, Any], options: Options, size: int, encoder: Encoder) -> Head:
    shortcut = encoder.output_size if options.direct and options.layers else 0
    match task:
        case Tag():
            return TagHead(size, shortcut, task.allowed(), len(task.labels))
        case Classify():
            return LabelHead(size, task.class_weights, task.several)
        case Regress():
            return ValueHead(size)
        case Keywords():
            return SpanHead(size, shortcut, task.width)
        case LanguageModel():
            assert isinstance(encoder, SymbolEncoder)
            return NextTokenHead(size, task.counts, encoder if options.tied else None)
    raise TypeError(f"{type(task).__name__} has no head")
