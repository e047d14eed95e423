"""Chooses the encoder for a task's features and the head for the task."""

from collections.abc import Callable
from typing import Any

from torch import nn

from rnnkit import limits
from rnnkit.cells import CELLS, Cell
from rnnkit.errors import OptionError
from rnnkit.features.frames import FrameFeatures
from rnnkit.features.notes import NoteFeatures
from rnnkit.features.questions import QuestionFeatures
from rnnkit.features.text import TextFeatures
from rnnkit.features.vocabulary import SymbolFeatures
from rnnkit.networks.budget import Budget, layer_weights, refuse_past
from rnnkit.networks.encoders.media import media_encoder
from rnnkit.networks.encoders.notes import NoteEncoder
from rnnkit.networks.encoders.questions import QuestionEncoder
from rnnkit.networks.encoders.symbols import SymbolEncoder
from rnnkit.networks.encoders.text import TextEncoder
from rnnkit.networks.heads.ctc import CTCHead
from rnnkit.networks.heads.decoder import DecoderHead, SpeechDecoderHead
from rnnkit.networks.heads.items import LabelHead, ValueHead
from rnnkit.networks.heads.next_token import NextTokenHead
from rnnkit.networks.heads.notes import NoteHead
from rnnkit.networks.heads.reader import ReaderHead
from rnnkit.networks.heads.reconstruction import FrameReconstruction, TextReconstruction
from rnnkit.networks.heads.spans import SpanHead
from rnnkit.networks.heads.tags import TagHead
from rnnkit.networks.network import Network
from rnnkit.networks.parts import Encoder, Head
from rnnkit.nn import Linear, Recurrent
from rnnkit.options import Options
from rnnkit.tasks.answer import Answer
from rnnkit.tasks.base import Task
from rnnkit.tasks.classify import Classify
from rnnkit.tasks.embed import Embed
from rnnkit.tasks.generated import Target
from rnnkit.tasks.hashed import DIRECT_WIDTH
from rnnkit.tasks.keywords import Keywords
from rnnkit.tasks.lm import LanguageModel
from rnnkit.tasks.music import Music
from rnnkit.tasks.regress import Regress
from rnnkit.tasks.tag import Tag
from rnnkit.tasks.transcribe import Transcribe
from rnnkit.tasks.translate import Translate

CellFactory = Callable[[int, int], Cell]


def cell_named(name: str) -> CellFactory:
    if name not in CELLS:
        raise OptionError(f"there is no cell {name!r}; the cells are {', '.join(CELLS)}")
    return CELLS[name]


def build(task: Task[Any, Any], options: Options, cell: CellFactory, most: int = limits.WEIGHTS) -> Network:
    """A network of more than `most` weights is refused."""
    refuse_past(limits.WEIGHTS, layer_weights(options, task.name))
    with Budget(most):
        return _network(task, options, cell)


def _network(task: Task[Any, Any], options: Options, cell: CellFactory) -> Network:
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
    return Network(encoder, stack, deep, _head(task, options, size, encoder, cell), options.dropout)


def _encoder(task: Task[Any, Any], options: Options) -> Encoder:
    if isinstance(task.features, QuestionFeatures):
        return QuestionEncoder(task.features, options)
    if isinstance(task.features, NoteFeatures):
        return NoteEncoder(task.features, options.embedding)
    if isinstance(task.features, FrameFeatures):
        return media_encoder(task.features, options.embedding)
    if isinstance(task.features, SymbolFeatures):
        return SymbolEncoder(len(task.features.vocabulary), options.embedding)
    assert isinstance(task.features, TextFeatures)
    direct_width = min(len(task.labels), DIRECT_WIDTH) if isinstance(task, Classify) else 1
    return TextEncoder(task.features, options.embedding, direct_width)


def _head(task: Task[Any, Any], options: Options, size: int, encoder: Encoder, cell: CellFactory) -> Head:
    shortcut = encoder.output_size if options.direct and options.layers else 0
    match task:
        case Answer():
            return ReaderHead(task, options, size)
        case Transcribe():
            return CTCHead(task, size)
        case Music():
            return NoteHead(task.features, size)
        case Embed(target=None, features=FrameFeatures() as features):
            return FrameReconstruction(features, options, size, cell)
        case Embed(target=Target() as target):
            return TextReconstruction(target, options, size, cell)
        case Translate(features=FrameFeatures()):
            return SpeechDecoderHead(task.target, options, size, cell, options.attention)
        case Translate():
            return DecoderHead(task.target, options, size, cell, options.attention)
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
