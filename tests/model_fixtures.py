"""Small committed models of each task and kind of input, trained on synthetic data, with inputs and their results.

`python tests/model_fixtures.py` writes those of the present format version. Files of a released version are never
written again: every later rnnkit that reads that version must give their results.
"""

import json
import tempfile
import zlib
from dataclasses import asdict
from pathlib import Path

import numpy as np

import rnnkit
from rnnkit.storage.modelfile import FORMAT_VERSION

FIXTURES = Path(__file__).parent / "fixtures"
FOLDER = FIXTURES / f"format-{FORMAT_VERSION}"


def cases(folder=FOLDER):
    """Each model's file name, with its `inputs` and their `results`."""
    with np.load(folder / "inputs.npz") as arrays:

        def restored(value):
            return arrays[value["array"]] if "array" in value else tuple(value["pair"]) if "pair" in value else value

        return json.loads((folder / "expected.json").read_text("utf-8"), object_hook=restored)


def as_json(results):
    return json.loads(json.dumps(list(map(asdict, results)), default=np.ndarray.tolist))


def _stored(value, arrays):
    if isinstance(value, np.ndarray):
        arrays[name := f"{value.shape} {zlib.crc32(value.tobytes())}"] = value
        return {"array": name}
    if isinstance(value, dict):
        return {key: _stored(each, arrays) for key, each in value.items()}
    if isinstance(value, list | tuple):
        parts = [_stored(each, arrays) for each in value]
        return {"pair": parts} if isinstance(value, tuple) else parts
    return value


def write():
    from toy_tasks import SMALL, TEXTS, TOYS

    arrays, expected = {}, {}

    def keep(name, writer, inputs):
        writer(FOLDER / name)
        results = as_json(rnnkit.load(FOLDER / name).predict(inputs))
        expected[name] = {"inputs": _stored(inputs, arrays), "results": results}

    def trained(name, **options):
        task, data, _ = TOYS[name]
        sizes = {"vocabulary": 300} | ({"vector_size": 32} if task in ("translate", "embed") else {})
        return rnnkit.train(task, data, **SMALL | sizes | {"epochs": 10, "precision": "float32"} | options)

    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, toy in TOYS.items():
        model = trained(name).quantize() if name == "music" else trained(name)  # its head is large at any size
        keep(f"{name.replace(' ', '-')}.rnn", model.save, toy.inputs)
    texts, wide = TOYS["tag"].inputs, trained("classify", hidden=24, embedding=24)
    keep("classify-int8.rnn", wide.quantize().save, texts)
    keep("classify-int8.onnx", wide.quantize().export, texts)
    keep("tag.onnx", trained("tag").export, texts)
    keep("translate.onnx", trained("translate").export, texts)
    keep("lm-stream.rnn", trained("lm", stream=True, unit="subword").save, texts)
    with tempfile.TemporaryDirectory() as folder:
        words = dict.fromkeys(" ".join(TEXTS[:5]).split())
        (vectors := Path(folder, "vectors.txt")).write_text(
            "".join(f"{word} {len(word)} {at % 3}\n" for at, word in enumerate(words))
        )
        keep("regress-vectors.rnn", trained("regress", vectors=vectors).save, texts)
    np.savez_compressed(FOLDER / "inputs.npz", **arrays)
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(case)}" for name, case in expected.items())
    (FOLDER / "expected.json").write_text(f"{{\n{lines}\n}}\n", "utf-8")


if __name__ == "__main__":
    write()
