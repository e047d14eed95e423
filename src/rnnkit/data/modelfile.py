"""The model file: arrays and JSON in one safetensors file, written atomically. Reading it runs no code.

The safetensors metadata has one key, `rnnkit`, whose value is the JSON object
`{"version": ..., "checksum": ..., "model": ...}`. The checksum, a CRC-32 of the model's JSON and of every array's
name, type, shape and bytes, catches damage; it is not a signature.
"""

import json
import os
import secrets
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from rnnkit.data.examples import FilePath, show
from rnnkit.errors import ModelFileError

FORMAT_VERSION = 0
_KEY = "rnnkit"


def write_model(path: FilePath, tensors: Mapping[str, NDArray[Any]], metadata: Mapping[str, Any]) -> None:
    """Save a model. If writing fails or the process dies, a file already at `path` stays whole."""
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    model = json.loads(json.dumps(metadata))  # as a reader will see it
    envelope = {"version": FORMAT_VERSION, "checksum": _checksum(arrays, model), "model": model}
    write_whole(path, safetensors.numpy.save(arrays, {_KEY: json.dumps(envelope, separators=(",", ":"))}))


def write_whole(path: FilePath, content: bytes) -> None:
    """Write a file all at once, or leave `path` as it was."""
    with _draft_beside(path) as (draft, target):
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)


def read_model(path: FilePath) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """The arrays and the metadata that `write_model` was given."""
    file = Path(path).expanduser()
    try:
        with file.open("rb") as stream:
            opening = stream.read(64)
        if _KEY.encode() not in opening or opening[8:9] != b"{":
            raise ModelFileError(f"{path}: not an rnnkit model; `rnnkit train` writes one")
        with safetensors.safe_open(file, framework="np") as content:
            envelope = json.loads(content.metadata()[_KEY])
            _check_version(envelope["version"], path)
            names = content.keys()
            arrays = {name: content.get_tensor(name) for name in names}
        model = envelope["model"]
        intact = isinstance(model, dict) and envelope["checksum"] == _checksum(arrays, model)
    except OSError as error:
        raise ModelFileError(f"{path}: cannot be read: {error.strerror or error}") from error
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ModelFileError(f"{path}: the model file is truncated or damaged; copy it again or retrain") from error
    if not intact:
        raise ModelFileError(f"{path}: the model file was altered after it was saved; copy it again or retrain")
    return arrays, model


def check_writable(path: FilePath, protect: Iterable[FilePath] = ()) -> None:
    """Fail now if a model could not be saved at `path`, or if that would overwrite one of `protect`."""
    with _draft_beside(path) as (_, target):
        for other in map(os.path.expanduser, protect):
            if target.exists() and os.path.exists(other) and target.samefile(other):
                raise ModelFileError(f"{path}: saving there would overwrite the data; choose another path")


@contextmanager
def _draft_beside(path: FilePath) -> Iterator[tuple[Path, Path]]:
    """A new, empty file in the folder of `path`, removed on leaving, and `path` with its links followed."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    draft = target.parent / f".rnnkit-{secrets.token_hex(6)}.tmp"
    try:
        if os.fspath(path).endswith(("/", os.sep)) or (target.exists() and not target.is_file()):
            raise ModelFileError(f"{path}: expected the path of a file, not a folder or device")
        if not target.parent.is_dir():
            raise ModelFileError(f"{path}: cannot be written: there is no folder {target.parent}")
        if target.exists() and not os.access(target, os.W_OK):
            raise ModelFileError(f"{path}: cannot be written: the file is read-only")
        draft.touch(exist_ok=False)
        try:
            yield draft, target
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ModelFileError(f"{path}: cannot be written: {error.strerror or error}") from error


def _check_version(version: object, path: FilePath) -> None:
    if version != FORMAT_VERSION:
        advice = "upgrade rnnkit" if isinstance(version, int) and version > FORMAT_VERSION else "retrain the model"
        raise ModelFileError(
            f"{path}: the model file has format version {show(version)} and this rnnkit reads version "
            f"{FORMAT_VERSION}; {advice}"
        )


def _checksum(arrays: Mapping[str, NDArray[Any]], model: object) -> int:
    checksum = zlib.crc32(json.dumps(model).encode())
    for name in sorted(arrays):
        array = arrays[name]
        checksum = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return checksum
