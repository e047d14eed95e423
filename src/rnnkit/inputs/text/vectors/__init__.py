"""Pretrained word vectors, from a text file or from the input embeddings of a Hugging Face model."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from rnnkit.inputs.text.vectors.hub import read_hub_vectors
from rnnkit.inputs.text.vectors.table import PieceVectors, WordVectors
from rnnkit.inputs.text.vectors.text_file import read_text_vectors
from rnnkit.io.examples import FilePath
from rnnkit.io.formats import existing_path

_MODEL_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = (".txt", ".vec", ".bin", ".gz", ".bz2", ".xz", ".zip")


def read_vectors(source: FilePath, encoding: str = "utf-8", keep: Iterable[str] = ()) -> WordVectors | PieceVectors:
    """Load pretrained vectors from a GloVe, word2vec or fastText text file, or from a Hugging Face model.

    Of a long text file, the first words are kept (such files list the commonest first), and any of `keep`.
    """
    if isinstance(source, str) and _is_model_name(source):
        return read_hub_vectors(source)
    path = existing_path(source)
    return read_hub_vectors(path) if path.is_dir() else read_text_vectors(path, encoding, keep)


def _is_model_name(source: str) -> bool:
    """Whether `source` names a model on the Hugging Face Hub, rather than a local path, even a mistyped one."""
    if not _MODEL_NAME.fullmatch(source) or source.lower().endswith(_FILE_SUFFIXES):
        return False
    return not os.path.exists(Path(source).parts[0])
