"""The keyword arguments of the public functions, for editors and type checkers.

The classes in `options` and in each task's package declare and document the options. A test keeps these equal to them.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, TypedDict

from rnnkit.io.examples import FilePath, Source
from rnnkit.options import Unit

if TYPE_CHECKING:
    from rnnkit.cells import CellFactory
    from rnnkit.model import Model

type Columns = str | int | Iterable[str | int]
"""One column or several, each by its name or by its number from 1."""


class ReadingArguments(TypedDict, total=False):
    """The keyword arguments that say how to read a data file: its encoding, and the roles of its columns."""

    encoding: str
    sheet: str | int
    text_column: Columns
    feature_column: Columns
    label_column: Columns
    label_names: str | Iterable[str]
    label_separator: str
    id_column: Columns
    time_column: str | int
    date_order: Literal["dmy", "mdy", "ymd"]
    group_column: str | int
    ignore_column: Columns
    media_folder: FilePath


class TrainingArguments(ReadingArguments, total=False):
    """The options of `rnnkit.train`. `rnnkit train --help` explains each."""

    valid: Source | None
    start_from: FilePath | Model | None
    quiet: bool
    unit: Unit
    target_unit: Unit
    cell: str | CellFactory
    hidden: int
    layers: int
    bidirectional: bool
    embedding: int
    deep_output: int
    vocabulary: int
    direct: bool
    vectors: FilePath
    ngram: int
    crop: int
    positions: bool
    tied: bool
    stream: bool
    attention: bool
    decoder_layers: int
    vector_size: int
    hops: int
    horizon: int
    season: int
    context: int
    known_column: Columns
    frequency: str
    combine: Literal["sum", "mean", "last"]
    epochs: int
    minutes: float
    batch_tokens: int
    window: int
    transpose: int
    repeats: bool
    learning_rate: float
    embedding_rate: float
    weight_decay: float
    dropout: float
    recurrent_dropout: float
    zoneout: float
    clip: float
    clip_by: Literal["norm", "value"]
    patience: int
    keep: Literal["best", "last"]
    attempts: int
    refit: bool
    linear_cost: float
    neighbours: bool
    recall_bias: float
    balance: bool
    precision: Literal["float32", "bfloat16"]
    seed: int
    threads: int
    device: str
    checkpoint: FilePath
    resume: bool
    transcriber: FilePath | Model


class DecodingArguments(TypedDict, total=False):
    """The options of `Model.predict`. `rnnkit predict --help` explains each."""

    top: int
    beam: int
    n_best: int
    length_penalty: float
    reconstruct: bool
    lm: FilePath | Model
    lm_weight: float
    future: Source
    transcriber: FilePath | Model


class EvaluationArguments(ReadingArguments, DecodingArguments):
    """The options of `Model.evaluate` and `Model.predict`."""


class SamplingArguments(TypedDict, total=False):
    """The options of `Model.sample`. `rnnkit sample --help` explains each."""

    prefix: FilePath
    length: int
    temperature: float
    top_k: int
    top_p: float
    only_new: bool
    until_end: bool
    unknown: bool
    seed: int
