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
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from rnnkit.errors import Error, FormatVersionError, ModelFileError
from rnnkit.io.examples import FilePath, printable, show
from rnnkit.storage.migration import from_version_1
from rnnkit.storage.outputs import write_atomically

FORMAT_VERSION = 2
KEY = "rnnkit"
_MAX_REASON_LENGTH = 300


def write_state(path: FilePath, state: Mapping[str, Any]) -> None:
    """Save nested dicts of JSON values and arrays. If writing fails, a file already at `path` stays whole."""
    arrays, envelope = _encode(state)
    write_atomically(path, safetensors.numpy.save(arrays, {KEY: json.dumps(envelope, separators=(",", ":"))}))


def read_state(path: FilePath) -> dict[str, Any]:
    """Read a state that `write_state` saved, and verify its checksum."""
    head = _first_bytes(path)
    if KEY.encode() not in head or head[8:9] != b"{":
        raise ModelFileError(f"{path}: not an rnnkit model; `rnnkit train` writes one")
    with _reading(path), safetensors.safe_open(Path(path).expanduser(), framework="np") as content:
        envelope, names = json.loads(content.metadata()[KEY]), content.keys()
        _check_version(envelope["version"], path)
        return _decode({name: content.get_tensor(name) for name in names}, envelope, path)


def state_as_text(state: Mapping[str, Any], graph: bytes) -> str:
    """Serialize a state as the metadata of an ONNX file: JSON with the arrays in base64 and a checksum of `graph`."""
    arrays, envelope = _encode({**state, "graph": [len(graph), zlib.crc32(graph)]})
    return json.dumps(envelope | {"arrays": base64.b64encode(safetensors.numpy.save(arrays)).decode()})


def read_onnx(path: FilePath) -> tuple[bytes, dict[str, Any]]:
    """Read an exported model. Returns the serialized graph and the state in its metadata."""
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
        state = _decode(arrays, envelope, path)
        size, checksum = state.pop("graph")
        if zlib.crc32(graph := content[:size]) != checksum:
            raise ModelFileError(f"{path}: the graph was altered after it was exported; copy it or export it again")
        return graph, state


def is_onnx(path: FilePath) -> bool:
    """Whether a file starts like ONNX: with field 1 of a protocol buffer, and without a safetensors JSON header."""
    head = _first_bytes(path)
    return head[:1] == b"\x08" and head[8:9] != b"{"


def _first_bytes(path: FilePath) -> bytes:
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
    """Return the JSON part of a state. Its arrays are moved to `arrays`, each named by its path."""
    rest = {}
    for key, value in state.items():
        if isinstance(value, np.ndarray):
            arrays[prefix + key] = np.asarray(value, order="C")
        else:
            rest[key] = _without_arrays(value, arrays, f"{prefix}{key}/") if isinstance(value, dict) else value
    return rest


def _encode(state: Mapping[str, Any]) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """Split a state into its arrays and the JSON object that goes with them, which has the version and checksum."""
    arrays: dict[str, NDArray[Any]] = {}
    model = json.loads(json.dumps(_without_arrays(state, arrays)))  # as a reader will see it
    return arrays, {"version": FORMAT_VERSION, "checksum": _checksum(arrays, model), "model": model}


def _decode(arrays: Mapping[str, NDArray[Any]], envelope: Mapping[str, Any], path: FilePath) -> dict[str, Any]:
    """Rebuild a state from its arrays and JSON envelope. Verifies the checksum, and migrates an older format."""
    state = envelope["model"]
    if not isinstance(state, dict) or envelope["checksum"] != _checksum(arrays, state):
        raise ModelFileError(f"{path}: the model file was altered after it was saved; copy it again or retrain")
    json.dumps(state, allow_nan=False)  # raises on any number that is not finite
    for name, array in arrays.items():
        *parents, key = name.split("/")
        reduce(getitem, parents, state)[key] = array
    return from_version_1(state, path) if envelope["version"] == 1 else state


def _check_version(version: object, path: FilePath) -> None:
    if version not in (1, FORMAT_VERSION):
        advice = "upgrade rnnkit" if isinstance(version, int) and version > FORMAT_VERSION else "retrain the model"
        raise FormatVersionError(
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


@contextmanager
def as_model_file_error(path: FilePath, kind: str = "model", passing: type[Error] = ModelFileError) -> Iterator[None]:
    """Context manager that turns errors caused by a file's bad contents into ModelFileError, except `passing`."""
    try:
        yield
    except passing:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, AssertionError, RuntimeError) as error:
        reason = printable(" ".join(f"{type(error).__name__}: {error}".split())[:_MAX_REASON_LENGTH])
        raise ModelFileError(f"{path}: not a {kind} that this version of rnnkit can use ({reason})") from error
