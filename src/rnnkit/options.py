"""The options of training, declared once. The command line's flags and help derive from this class."""
# ruff: noqa: RUF009  # `_option` makes a field

import math
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin

from rnnkit.errors import OptionError

Unit = Literal["word", "char", "subword"]

_HASHED = ("tag", "classify", "regress", "keywords")
_DECODED = ("translate", "embed")


def _option(default: Any, group: str, help: str, **rules: Any) -> Any:
    """Rules: `least`, `most`, `above` and `below` bound a number; `tasks` limits the option to some tasks."""
    return field(default=default, metadata={"group": group, "help": help, **rules})


@dataclass(frozen=True)
class Options:
    """Every setting of a run. A task replaces the defaults below by its own, which follow the size of the data."""

    unit: Unit | None = _option(None, "Network", "What a token is. Default: chosen from the data.")
    target_unit: Unit | None = _option(None, "Network", "The same for the output.", tasks=("translate",))
    cell: str = _option("lstm", "Network", "The recurrent cell, such as lstm, gru or rnn.")
    hidden: int = _option(128, "Network", "Units in each layer and direction.", least=1, most=8192)
    layers: int = _option(1, "Network", "Recurrent layers; 0 shows what the features do alone.", least=0, most=64)
    bidirectional: bool = _option(True, "Network", "Also read from the end to the start.")
    embedding: int = _option(64, "Network", "Size of a token's vector.", least=1, most=8192)
    deep_output: int = _option(0, "Network", "Feed-forward layers between the stack and the output.", least=0, most=64)
    direct: bool = _option(
        True, "Network", "Let the input features also reach the output directly.", tasks=(*_HASHED, "answer")
    )
    tied: bool = _option(False, "Network", "Use the tokens' vectors as output weights too.", tasks=("lm",))
    attention: bool = _option(
        True, "Network", "Let the decoder look at each step of the input, not at one vector.", tasks=("translate",)
    )
    decoder_layers: int = _option(2, "Network", "The decoder's recurrent layers.", least=1, most=64, tasks=_DECODED)
    vector_size: int = _option(
        256, "Network", "Size of the one vector that sums up an input.", least=16, most=8192, tasks=_DECODED
    )
    hops: int = _option(
        3,
        "Network",
        "How often the reader goes over the context. Default: 3 for text, else 1.",
        least=1,
        most=16,
        tasks=("answer",),
    )
    stream: bool = _option(False, "Network", "The data is one running text, not an item a line.", tasks=("lm",))
    vocabulary: int = _option(30_000, "Network", "The most tokens or hashed features to learn a vector for.", least=2)
    vectors: str | None = _option(
        None,
        "Network",
        "Word vectors: a GloVe, word2vec or fastText text file, or a Hugging Face model.",
        tasks=(*_HASHED, "answer"),
    )

    epochs: int = _option(10, "Training", "Passes over the data. Default: set by its size.", least=1)
    minutes: float | None = _option(None, "Training", "A wall-time budget that the schedule fits itself to.", above=0)
    batch_tokens: int = _option(512, "Training", "Tokens in a batch.", least=1)
    window: int = _option(
        64, "Training", "With --stream or music, the steps that gradients reach.", least=1, tasks=("lm", "music")
    )
    transpose: int = _option(
        0, "Training", "Shift the music by up to so many semitones.", least=0, most=24, tasks=("music",)
    )
    learning_rate: float = _option(0.004, "Training", "The peak learning rate.", above=0)
    embedding_rate: float = _option(
        1.5,
        "Training",
        "The learning rate of the features' vectors, as a multiple of the peak.",
        least=0,
        tasks=(*_HASHED, "answer"),
    )
    weight_decay: float = _option(0.01, "Training", "AdamW's weight decay.", least=0)
    dropout: float = _option(0.3, "Training", "Dropout before, between and after the layers.", least=0, below=1)
    recurrent_dropout: float = _option(0.0, "Training", "Dropout of the state, one mask a sequence.", least=0, below=1)
    zoneout: float = _option(0.0, "Training", "The chance that a unit keeps its previous state.", least=0, below=1)
    clip: float = _option(5.0, "Training", "The gradient clipping threshold; 0 turns clipping off.", least=0)
    clip_by: Literal["norm", "value"] = _option("norm", "Training", "Clip the whole gradient's norm, or each value.")
    patience: int = _option(5, "Training", "Epochs without improvement before training winds down.", least=1)
    keep: Literal["best", "last"] = _option("best", "Training", "Keep the best epoch on validation data, or the last.")
    balance: bool = _option(False, "Training", "Give every class the same total weight.", tasks=("classify",))
    precision: Literal["float32", "bfloat16"] = _option(
        "float32", "Training", "Of the products in training. bfloat16 is used only if the processor has it."
    )
    seed: int = _option(0, "Training", "Seeds the weights, the batches and the validation slice.", least=0, below=2**63)
    threads: int | None = _option(None, "Training", "CPU threads. Default: PyTorch's.", least=1, below=4097)
    device: str = _option("cpu", "Training", "cpu, or cuda for a GPU.")
    checkpoint: str | None = _option(
        None, "Training", "Where to keep the state of training as it goes. Default of the command: MODEL.checkpoint."
    )
    resume: bool = _option(False, "Training", "Continue from the checkpoint, if there is one.")

    encoding: str = _option("utf-8", "Reading", "The encoding of the text files.")
    text_column: str | None = _option(None, "Reading", "The column that holds the text, by name or number.")
    label_column: str | None = _option(None, "Reading", "The column that holds the target, by name or number.")
    label_separator: str | None = _option(None, "Reading", "What separates several labels in one cell.")

    def design(self) -> str:
        """The recurrent stack in a few words."""
        if not self.layers:
            return "no recurrent layers"
        return f"{self.layers} x {self.hidden} {'bidirectional ' if self.bidirectional else ''}{self.cell}"

    def group(self, name: str) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(self) if option.metadata["group"] == name}


@dataclass(frozen=True)
class Sampling:
    """How a language model writes, or a music model plays."""

    n: int = _option(10, "Sampling", "How many items, passages or pieces.", least=1)
    prefix: str = _option("", "Sampling", "Text that each starts with; for music, a MIDI or JSON file.")
    length: int = _option(200, "Sampling", "The most tokens to add; for music, notes or steps.", least=0)
    temperature: float = _option(1.0, "Sampling", "Below 1 is safer, above 1 bolder; 0 is the likeliest.", least=0)
    top_k: int | None = _option(None, "Sampling", "Choose among so many of the likeliest tokens.", least=1)
    top_p: float = _option(1.0, "Sampling", "Choose among the likeliest tokens that add up to this.", above=0, most=1)
    only_new: bool = _option(False, "Sampling", "Give only items that are not in the training data, each once.")
    unknown: bool = _option(False, "Sampling", "Allow <unk>, which stands for any token outside the vocabulary.")
    seed: int | None = _option(None, "Sampling", "Makes the samples repeatable.", least=0)


@dataclass(frozen=True)
class Decoding:
    """How a trained model reaches its results."""

    top: int | None = _option(
        None, "Decoding", "Give the probabilities of this many labels.", least=1, tasks=("classify", "answer")
    )
    beam: int | None = _option(
        None,
        "Decoding",
        "How many hypotheses the search keeps; 1 is greedy.",
        least=1,
        most=1000,
        tasks=("translate", "transcribe", "embed"),
    )
    n_best: int = _option(1, "Decoding", "Give this many translations.", least=1, most=1000, tasks=("translate",))
    length_penalty: float = _option(
        0.6, "Decoding", "Divide a log probability by the length to this power.", least=0, most=4, tasks=("translate",)
    )
    lm: Any = _option(None, "Decoding", "An rnnkit language model that helps the search.", tasks=("transcribe",))
    lm_weight: float | None = _option(
        None,
        "Decoding",
        "How much the training words, or --lm, count beside the sound; 0 is not at all. Default: tuned on validation.",
        least=0,
        tasks=("transcribe",),
    )
    reconstruct: bool = _option(False, "Decoding", "Also decode each vector back.", tasks=("embed",))
    transcriber: Any = _option(
        None, "Decoding", "A transcribe model that turns spoken passages into text.", tasks=("answer",)
    )


FIELDS = {option.name: option for option in fields(Options)}
DECODING_FIELDS = {option.name: option for option in fields(Decoding)}
SAMPLING_FIELDS = {option.name: option for option in fields(Sampling)}


def flag(name: str) -> str:
    return "-" * min(len(name), 2) + name.replace("_", "-")


def checked(given: Mapping[str, Any], task: str, declared: Mapping[str, Field[Any]] = FIELDS) -> dict[str, Any]:
    """The options that the user set (None leaves one unset), as plain values, or an error that names the bad one."""
    for name in given:
        if name not in declared:
            close = get_close_matches(name, declared, n=1)
            raise OptionError(f"there is no option {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
    return {name: _checked(declared[name], value, task) for name, value in given.items() if value is not None}


def _checked(option: Field[Any], value: Any, task: str) -> Any:
    name, rules, kind = option.name, option.metadata, option.type
    if task not in rules.get("tasks", [task]):
        raise OptionError(f"{flag(name)} is for {', '.join(rules['tasks'])}, not for {task}")
    if kind is Any:  # a model, or the path of one
        return value
    kinds = get_args(kind) or (kind,)
    if choices := next((get_args(each) for each in (kind, *kinds) if get_origin(each) is Literal), None):
        valid, expected = value in choices, "one of " + ", ".join(choices)
    elif bool in kinds:
        valid, expected = isinstance(value, bool), "True or False"
    elif str in kinds:
        value = str(value) if name.endswith("column") or hasattr(value, "__fspath__") else value
        valid, expected = isinstance(value, str), "text"
    else:
        return _checked_number(option, value, whole=int in kinds)
    if not valid:
        raise OptionError(f"{flag(name)} must be {expected}, not {value!r}")
    return value


def _checked_number(option: Field[Any], value: Any, whole: bool) -> float:
    name, rules = option.name, option.metadata
    numeric = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not numeric or not abs(value) < math.inf:
        raise OptionError(f"{flag(name)} must be a {'whole ' if whole else ''}number, not {value!r}")
    number = int(value) if whole else float(value)
    if number < rules.get("least", -math.inf):
        raise OptionError(f"{flag(name)} must be at least {rules['least']}, not {value}")
    if number > rules.get("most", math.inf):
        raise OptionError(f"{flag(name)} must be at most {rules['most']}, not {value}")
    if number <= rules.get("above", -math.inf):
        raise OptionError(f"{flag(name)} must be above {rules['above']}, not {value}")
    if number >= rules.get("below", math.inf):
        raise OptionError(f"{flag(name)} must be below {rules['below']}, not {value}")
    return number
