"""The options that all tasks share, and how options are declared and checked.

A task adds its own by subclassing `Options` or `Decoding`. The command line's flags and help derive from the fields.
"""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from rnnkit.errors import OptionError

Unit = Literal["word", "char", "subword"]

_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_TYPE_NAMES = {bool: "True or False", str: "text", int: "a whole number", float: "a number"}


def option(default: Any, group: str, help: str, **rules: Any) -> Any:
    """Declare a field of an options class. `--help` lists it under `group`.

    The rules `ge`, `gt`, `le` and `lt` bound a number. `saved=False` keeps the value out of the model file. `file` says
    what the file that the option names holds. With `model_for`, the value is a model for that task, or its path.
    """
    return field(default=default, metadata={"group": group, "help": help, **rules})


@dataclass(frozen=True)
class Options:
    """The hyperparameters and settings of a training run. Each task overrides these defaults to suit the data."""

    unit: Unit | None = option(None, "Network", "How to split text into tokens. Default: chosen from the data.")
    cell: str = option("lstm", "Network", "The recurrent cell, such as lstm, gru, rnn, min-gru, mamba or delta-net.")
    hidden: int = option(128, "Network", "Hidden units in each layer and direction.", ge=1, le=8192)
    layers: int = option(1, "Network", "Number of recurrent layers. With 0, the features work alone.", ge=0, le=64)
    bidirectional: bool = option(True, "Network", "Also read each input from its end to its start.")
    embedding: int = option(64, "Network", "Size of a token's embedding.", ge=1, le=8192)
    deep_output: int = option(0, "Network", "Feed-forward layers after the recurrent layers.", ge=0, le=64)
    vocabulary: int = option(30_000, "Network", "Maximum number of tokens or hashed features to embed.", ge=2)

    epochs: int = option(10, "Training", "Passes over the data. Default: until validation stops improving.", ge=1)
    minutes: float | None = option(None, "Training", "A time budget. The learning rate schedule adapts to it.", gt=0)
    batch_tokens: int = option(512, "Training", "Batch size, in tokens or frames.", ge=1)
    learning_rate: float = option(0.004, "Training", "The peak learning rate.", gt=0)
    weight_decay: float = option(0.01, "Training", "AdamW's weight decay.", ge=0)
    dropout: float = option(0.3, "Training", "Dropout before, between and after the layers.", ge=0, lt=1)
    recurrent_dropout: float = option(0.0, "Training", "Dropout of the state, with one mask per sequence.", ge=0, lt=1)
    zoneout: float = option(0.0, "Training", "The probability that a unit keeps its previous state.", ge=0, lt=1)
    clip: float = option(5.0, "Training", "The gradient clipping threshold; 0 turns clipping off.", ge=0)
    clip_by: Literal["norm", "value"] = option("norm", "Training", "Clip the whole gradient's norm, or each value.")
    patience: int = option(5, "Training", "Epochs without improvement before training stops early.", ge=1)
    keep: Literal["best", "last"] = option("best", "Training", "Keep the best epoch on validation data, or the last.")
    attempts: int = option(1, "Training", "Train from new random weights up to this often, and keep the best.", ge=1)
    refit: bool = option(False, "Training", "End by training on the examples that were held out for validation too.")
    precision: Literal["float32", "bfloat16"] = option(
        "float32", "Training", "Precision of matrix multiplications in training. bfloat16 needs processor support."
    )
    seed: int = option(0, "Training", "Seeds the weights, the batches and the validation split.", ge=0, le=2**63 - 1)
    threads: int | None = option(None, "Training", "Number of CPU threads. Default: PyTorch's.", ge=1, le=4096)
    device: str = option("cpu", "Training", "Where to train: cpu, or cuda for a GPU.")
    checkpoint: str | None = option(
        None, "Training", "The file for periodic checkpoints. Default of the command: MODEL.checkpoint.", saved=False
    )
    resume: bool = option(False, "Training", "Continue from the checkpoint, if there is one.", saved=False)

    encoding: str = option("utf-8", "Reading", "The encoding of the text files.")
    sheet: str | None = option(None, "Reading", "The sheet of a workbook, by name or number.")
    text_column: str | list[str] | None = option(None, "Reading", "The input's column, by name or number. May repeat.")
    feature_column: str | list[str] | None = option(
        None, "Reading", "A column of numbers or categories beside the text, or a channel of a series. May repeat."
    )
    label_column: str | list[str] | None = option(
        None, "Reading", "The target's column. May repeat, with a column of 0 and 1 for each label."
    )
    label_names: str | list[str] | None = option(
        None, "Reading", "Names, separated by commas, for labels or tags that are numbers from 0 or 0/1 vectors."
    )
    label_separator: str | None = option(None, "Reading", "The separator between several labels in one cell.")
    id_column: str | list[str] | None = option(None, "Reading", "The column whose rows form one series or sentence.")
    time_column: str | None = option(None, "Reading", "The column that orders the rows of a series.")
    date_order: Literal["dmy", "mdy", "ymd"] | None = option(
        None, "Reading", "The order of day, month and year in dates such as 01/02/03, where the dates leave it open."
    )
    group_column: str | None = option(
        None, "Reading", "The column, such as a speaker, whose rows stay on one side of the validation split."
    )
    ignore_column: str | list[str] | None = option(None, "Reading", "A column that is not read. May repeat.")
    media_folder: str | None = option(None, "Reading", "The folder in which relative paths of media start.")

    def architecture(self) -> str:
        """Describe the recurrent layers in a few words."""
        if not self.layers:
            return "no recurrent layers"
        return f"{self.layers} x {self.hidden} {'bidirectional ' if self.bidirectional else ''}{self.cell}"

    def summary(self, names: Iterable[str]) -> str:
        """Spell these options as flags of the command."""
        values = {name: getattr(self, name) for name in sorted(names)}
        return " ".join(
            flag(name if value else f"no_{name}") if isinstance(value, bool) else f"{flag(name)} {value}"
            for name, value in values.items()
            if value is not None
        )

    def group(self, name: str) -> dict[str, Any]:
        """Return the options of one `--help` section, such as "Network" or "Reading", as a dict of their values."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.metadata["group"] == name}

    def files(self) -> dict[Field[Any], Path]:
        """Return the path of each option that names an existing file or folder, such as `vectors`."""
        named = (each for each in fields(self) if "file" in each.metadata and getattr(self, each.name))
        return {each: path for each in named if (path := Path(getattr(self, each.name)).expanduser()).exists()}

    def for_saving(self) -> Self:
        """Return a copy to store in a model file: paths are cut to file names, and run-only options are reset."""
        changes: dict[str, Any] = {each.name: path.name for each, path in self.files().items()}
        changes |= {each.name: each.default for each in fields(self) if not each.metadata.get("saved", True)}
        return replace(self, **changes)


@dataclass(frozen=True)
class FeatureOptions(Options):
    """Training options of the tasks that embed words by hashed features, such as `tag` and `classify`."""

    direct: bool = option(True, "Network", "Add a linear model or skip connection from the features to the output.")
    vectors: str | None = option(
        None,
        "Network",
        "Word vectors: a GloVe, word2vec or fastText file, or a Hugging Face model.",
        file="word vectors",
    )
    ngram: int | None = option(
        None, "Network", "The longest run of tokens that is one feature. Default: set by their entropy.", ge=1, le=32
    )
    positions: bool | None = option(
        None, "Network", "Make features of tokens at absolute positions. Default: if a test shows that they matter."
    )
    crop: int | None = option(
        None, "Network", "Video: the side in pixels of the window that follows the motion; 0 for whole frames.", ge=0
    )
    linear_cost: float | None = option(
        None, "Training", "The linear model's C: lower is more regularised. Default: chosen on validation data.", gt=0
    )
    embedding_rate: float = option(1.5, "Training", "The embeddings' learning rate, as a multiple of the peak.", ge=0)


@dataclass(frozen=True)
class DecoderOptions(Options):
    """Training options of the encoder-decoder tasks, `translate` and `embed`."""

    decoder_layers: int = option(2, "Network", "Number of recurrent layers in the decoder.", ge=1, le=64)
    vector_size: int = option(256, "Network", "Size of the vector that summarises an input.", ge=16, le=8192)


@dataclass(frozen=True)
class WindowOptions(Options):
    """The options of the tasks that train on windows of long sequences."""

    window: int = option(64, "Training", "Time steps of truncated backpropagation, for music or --stream.", ge=1)


@dataclass(frozen=True)
class Sampling:
    """The options of `Model.sample`."""

    n: int = option(10, "Sampling", "How many items, passages or pieces to sample.", ge=1)
    prefix: str = option("", "Sampling", "Text that each sample starts with; for music, a MIDI or JSON file.")
    length: int = option(200, "Sampling", "Maximum number of tokens to add; for music, notes or beats.", ge=0)
    temperature: float = option(1.0, "Sampling", "Divides the logits: lower is safer, and 0 is greedy.", ge=0)
    top_k: int | None = option(None, "Sampling", "Sample only from this many of the likeliest tokens.", ge=1)
    top_p: float = option(1.0, "Sampling", "Sample only from the likeliest tokens with this total mass.", gt=0, le=1)
    only_new: bool = option(False, "Sampling", "Give only items that are not in the training data, each once.")
    until_end: bool = option(False, "Sampling", "Let a piece of music end before --length, where the model ends it.")
    unknown: bool = option(False, "Sampling", "Allow <unk>, which stands for any token outside the vocabulary.")
    seed: int | None = option(None, "Sampling", "Makes the samples repeatable.", ge=0)


@dataclass(frozen=True)
class Decoding:
    """The base class of the options of `Model.predict`."""


@dataclass(frozen=True)
class TopDecoding(Decoding):
    """The prediction options of the tasks that rank labels."""

    top: int | None = option(None, "Decoding", "Give the probabilities of this many labels.", ge=1)


@dataclass(frozen=True)
class BeamDecoding(Decoding):
    """The prediction options of the tasks that use beam search."""

    beam: int | None = option(None, "Decoding", "The width of the beam search; 1 is greedy.", ge=1, le=1000)


def flag(name: str) -> str:
    """An option's name as the command line spells it."""
    return "-" * min(len(name), 2) + name.replace("_", "-")


def value_type(declared: Field[Any]) -> Any:
    """Return the type of an option's field without its `| None`."""
    return declared.type if get_origin(declared.type) is Literal else (*get_args(declared.type), declared.type)[0]


def repeats(declared: Field[Any]) -> bool:
    """Whether an option may have a list of values."""
    return list[str] in get_args(declared.type)


def checked(options_class: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the options that a user set, and return them as plain values. None leaves an option unset."""
    declared = {each.name: each for each in fields(options_class)}
    for name in (name for name in values if name not in declared):
        close = get_close_matches(name, declared, n=1)
        raise OptionError(f"there is no option {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
    return {name: _checked(declared[name], value) for name, value in values.items() if value is not None}


def _checked(declared: Field[Any], value: Any) -> Any:
    from msgspec import Meta, ValidationError, convert

    if declared.type is Any:
        return value
    if repeats(declared) and isinstance(value, Iterable) and not isinstance(value, str | bytes):
        values = list(map(str, value))
        return values[0] if len(values) == 1 else values or None
    kind, plain = value_type(declared), value.item() if getattr(value, "ndim", 1) == 0 else value
    if isinstance(value, os.PathLike) or declared.name.endswith(("column", "sheet")):
        plain = str(value)
    expected = _TYPE_NAMES.get(kind) or "one of " + ", ".join(get_args(kind))
    try:
        plain = convert(None if isinstance(plain, float) and not math.isfinite(plain) else plain, kind)
        for rule, limit in declared.metadata.items():
            if rule in _BOUNDS:
                expected = f"{_BOUNDS[rule]} {limit}"
                convert(plain, Annotated[kind, Meta(**{rule: limit})])
    except ValidationError:
        raise OptionError(f"{flag(declared.name)} must be {expected}, not {value!r}") from None
    return plain
