"""The input embedding table and the tokenizer of a Hugging Face model. None of the model's code is fetched or run."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors

from rnnkit.errors import DataError, require
from rnnkit.inputs.text.vectors.table import PieceVectors, standardise

_WEIGHTS, _SHARDS = "model.safetensors", "model.safetensors.index.json"

# How architectures name the table: BERT, GPT-2, T5 and BART, Llama, ModernBERT, GPT-NeoX, static embeddings.
_TABLE_NAMES = (
    *("word_embeddings.weight", "wte.weight", "shared.weight", "embed_tokens.weight", "tok_embeddings.weight"),
    *("embed_in.weight", "embedding.weight", "embeddings"),
)


def read_hub_vectors(model: str | Path) -> PieceVectors:
    """Load the input embeddings and tokenizer of a Hugging Face model, from a local folder or by its Hub name."""
    require("tokenizers", "vectors")  # before any download
    require("ml_dtypes", "vectors")  # importing it teaches NumPy, and so safetensors, bfloat16
    tokenizer = _fetch(model, "tokenizer.json")
    if tokenizer is None:
        raise DataError(f"{model}: expected a Hugging Face model with a tokenizer.json")
    try:
        weights = _fetch(model, _WEIGHTS)
        if weights is None and (shards := _fetch(model, _SHARDS)):
            shard_of = json.loads(shards.read_bytes())["weight_map"]
            weights = _fetch(model, Path(shard_of[_table_name(shard_of, model)]).name)
        if weights is None:
            raise DataError(f"{model}: expected a Hugging Face model with a {_WEIGHTS}; pickled weights are not read")
        with safetensors.safe_open(weights, framework="np") as file:
            table = file.get_tensor(_table_name(file.keys(), model)).astype(np.float32)
        if table.ndim != 2 or not np.isfinite(table).all():
            raise DataError(f"{model}: expected its input embeddings to be a table of finite numbers")
        definition = json.dumps(json.loads(tokenizer.read_bytes()), ensure_ascii=False, separators=(",", ":"))
        return PieceVectors(standardise(table), np.frombuffer(definition.encode(), np.uint8))
    except DataError:
        raise
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise DataError(f"{model}: cannot read this Hugging Face model: {error}") from error


def _fetch(model: str | Path, name: str) -> Path | None:
    """Return the local path of one of the model's files, downloading it if needed, or None if there is no such file."""
    if isinstance(model, Path):
        return model / name if (model / name).is_file() else None
    hub = require("huggingface_hub", "vectors")
    try:
        return Path(hub.hf_hub_download(model, name))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the hub passes on the errors of whichever HTTP client it uses
        reason = str(error).strip().partition("\n")[0]
        raise DataError(f"{model}: not a file or folder here, and not fetched from Hugging Face: {reason}") from error


def _table_name(names: Iterable[str], model: str | Path) -> str:
    listed = sorted(names)
    for usual in _TABLE_NAMES:
        for name in listed:
            if f".{name}".endswith(f".{usual}"):
                return name
    raise DataError(f"{model}: found no table of input embeddings among its weights; expected a text model")
