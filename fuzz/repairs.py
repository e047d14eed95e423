"""Lengths and checksums put right in a mutated file, so that the mutation gets past them to what they guard."""

import io
import json
import re
import zipfile
from pathlib import Path

import safetensors.numpy

from rnnkit.storage.modelfile import KEY, _checksum


def _midi(path: Path) -> None:
    header, *tracks = path.read_bytes().split(b"MTrk")
    path.write_bytes(b"MTrk".join([header, *(len(track[4:]).to_bytes(4) + track[4:] for track in tracks)]))


def _npz(path: Path) -> None:
    members = re.findall(rb"\x93NUMPY.*?(?=PK[\x01\x03]|\Z)", path.read_bytes(), re.DOTALL)
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, member in zip("xyz", members, strict=False):
            archive.writestr(f"{name}.npy", member)
    path.write_bytes(stream.getvalue())


def _model(path: Path) -> None:
    content = path.read_bytes()[8:]
    try:
        header, end = json.JSONDecoder().raw_decode(content.decode("latin-1"))
        envelope = json.loads(header.pop("__metadata__")[KEY])
        size = max(array["data_offsets"][1] for array in header.values())
        arrays = safetensors.numpy.load(end.to_bytes(8, "little") + content[:end] + content[-size:])
        envelope["checksum"] = _checksum(arrays, envelope["model"])
        path.write_bytes(safetensors.numpy.save(arrays, {KEY: json.dumps(envelope)}))
    except Exception:  # beyond repair, so it is read as it is
        return


REPAIRS = {".mid": _midi, ".npz": _npz, ".rnn": _model}
