"""The model file: arrays and JSON in one safetensors file, written atomically. Reading it runs no code.

The safetensors metadata has one key, `rnnkit`, whose value is the JSON object
`{"version": ..., "checksum": ..., "model": ...}`. The checksum, a CRC-32 of the model's JSON and of every array's
name, type, shape and bytes, catches damage; it is not a signature.
"""

import base64
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from rnnkit.data.examples import FilePath, show
from rnnkit.data.migration import from_version_1
from rnnkit.data.outputs import write_whole
from rnnkit.errors import ModelFileError

FORMAT_VERSION = 2
KEY = "rnnkit"


def write_state(path: FilePath, state: Mapping[str, Any]) -> None:
    """Save nested dicts of JSON values and arrays."""
    arrays: dict[str, NDArray[Any]] = {}
    write_model(path, arrays, _without_arrays(state, arrays))


def read_state(path: FilePath) -> dict[str, Any]:
    """What `write_state` was given."""
    arrays, model, version = _read_file(path)
    with _reading(path):
        return _current(_with_arrays(model, arrays), version)


def state_as_text(state: Mapping[str, Any], graph: bytes) -> str:
    """The metadata that ends an ONNX file after `graph`: the same JSON object, with its `arrays` in base64."""
    found: dict[str, NDArray[Any]] = {}
    arrays, envelope = _sealed(found, _without_arrays({**state, "graph": [len(graph), zlib.crc32(graph)]}, found))
    return json.dumps(envelope | {"arrays": base64.b64encode(safetensors.numpy.save(arrays)).decode()})


def read_onnx(path: FilePath) -> tuple[bytes, dict[str, Any]]:
    """The graph and the state that `state_as_text` was given."""
    with _reading(path):
        with Path(path).expanduser().open("rb") as file:
            content = file.read(min(os.fstat(file.fileno()).st_size, 2**31))  # no protocol buffer is longer
        if (start := content.rfind(b'{"version":')) < 0:
            raise ModelFileError(
                f"{path}: a truncated ONNX file, or not of an rnnkit model; `rnnkit export` writes one"
            )
        envelope = json.loads(content[start:])
        _check_version(envelope["version"], path)
        arrays = safetensors.numpy.load(base64.b64decode(envelope["arrays"], validate=True))
        state = _with_arrays(_unsealed(arrays, envelope, path), arrays)
        size, checksum = state.pop("graph")
        if zlib.crc32(graph := content[:size]) != checksum:
            raise ModelFileError(f"{path}: the graph was altered after it was exported; copy it or export it again")
        return graph, _current(state, envelope["version"])


def is_onnx(path: FilePath) -> bool:
    """By how it opens: with field 1 of a protocol buffer, and without the JSON header of a safetensors file."""
    opening = _opening(path)
    return opening[:1] == b"\x08" and opening[8:9] != b"{"


def write_model(path: FilePath, tensors: Mapping[str, NDArray[Any]], metadata: Mapping[str, Any]) -> None:
    """Save a model. If writing fails or the process dies, a file already at `path` stays whole."""
    arrays, envelope = _sealed(tensors, metadata)
    write_whole(path, safetensors.numpy.save(arrays, {KEY: json.dumps(envelope, separators=(",", ":"))}))


def read_model(path: FilePath) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """The arrays and the metadata that `write_model` was given."""
    return _read_file(path)[:2]


def _current(state: dict[str, Any], version: int) -> dict[str, Any]:
    return from_version_1(state) if version == 1 else state


def _read_file(path: FilePath) -> tuple[dict[str, NDArray[Any]], dict[str, Any], int]:
    opening = _opening(path)
    if KEY.encode() not in opening or opening[8:9] != b"{":
        raise ModelFileError(f"{path}: not an rnnkit model; `rnnkit train` writes one")
    with _reading(path), safetensors.safe_open(Path(path).expanduser(), framework="np") as content:
        envelope = json.loads(content.metadata()[KEY])
        _check_version(envelope["version"], path)
        names = content.keys()
        arrays = {name: content.get_tensor(name) for name in names}
        return arrays, _unsealed(arrays, envelope, path), envelope["version"]


def _opening(path: FilePath) -> bytes:
    with _reading(path), Path(path).expanduser().open("rb") as stream:
        return stream.read(64)


@contextmanager
def _reading(path: FilePath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelFileError(f"{path}: cannot be read: {error.strerror or error}") from error
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ModelFileError(f"{path}: the model file is truncated or damaged; copy it again or retrain") from error


def _without_arrays(state: Mapping[str, Any], arrays: dict[str, NDArray[Any]], prefix: str = "") -> dict[str, Any]:
    """The JSON part of a state. Its arrays go to `arrays`, each named by its path."""
    rest = {}
    for key, value in state.items():
        if isinstance(value, np.ndarray):
            arrays[prefix + key] = value
        else:
            rest[key] = _without_arrays(value, arrays, f"{prefix}{key}/") if isinstance(value, dict) else value
    return rest


def _with_arrays(state: dict[str, Any], arrays: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    for name, array in arrays.items():
        *parents, key = name.split("/")
        holder = state
        for parent in parents:
            holder = holder[parent]
        holder[key] = array
    return state


def _sealed(tensors: Mapping[str, NDArray[Any]], metadata: object) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """The arrays as safetensors takes them, and the JSON object that goes with them."""
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    model = json.loads(json.dumps(metadata))  # as a reader will see it
    return arrays, {"version": FORMAT_VERSION, "checksum": _checksum(arrays, model), "model": model}


def _unsealed(arrays: Mapping[str, NDArray[Any]], envelope: Mapping[str, Any], path: FilePath) -> dict[str, Any]:
    model = envelope["model"]
    if not isinstance(model, dict) or envelope["checksum"] != _checksum(arrays, model):
        raise ModelFileError(f"{path}: the model file was altered after it was saved; copy it again or retrain")
    return model


def _check_version(version: object, path: FilePath) -> None:
    if version not in (1, FORMAT_VERSION):
        advice = "upgrade rnnkit" if isinstance(version, int) and version > FORMAT_VERSION else "retrain the model"
        raise ModelFileError(
            f"{path}: the model file has format version {show(version)} and this rnnkit reads versions "
            f"1 to {FORMAT_VERSION}; {advice}"
        )


def _checksum(arrays: Mapping[str, NDArray[Any]], model: object) -> int:
    checksum = zlib.crc32(json.dumps(model).encode())
    for name in sorted(arrays):
        array = arrays[name]
        checksum = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return checksum
