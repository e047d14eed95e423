"""The inference back end that runs an exported model in ONNX Runtime, without PyTorch."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from rnnkit.batch import Array, Batch, Inputs, Rows
from rnnkit.errors import Error, ModelFileError, require
from rnnkit.io.examples import FilePath
from rnnkit.options import Decoding
from rnnkit.runtime.feeds import feed
from rnnkit.storage.modelfile import as_model_file_error
from rnnkit.tasks.backend import Backend, Outputs, RecurrentState, StepOutputs
from rnnkit.tasks.base import AnyTask

_MAX_ITEMS = 128
_MAX_STEPS = 4096  # per call, padding included
_FATAL_ONLY = 4  # the runtime's errors arrive as exceptions, and need not be printed as well
_DTYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64}


def open_session(graph: bytes) -> Any:
    """Load a serialized ONNX model in ONNX Runtime, on the CPU."""
    # ONNX Runtime's official builds send usage data to Microsoft unless this is set before they initialise.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    return runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])


class OnnxBackend(Backend):
    """Runs an exported model in ONNX Runtime, on padded arrays whose names and shapes it reads from the graph.

    An output `next_X` is the state that the next call takes as `X`. Where an output's second axis has a name, the input
    or output of that name has its lengths; those of `time` are in `lengths`.
    """

    def __init__(self, graph: bytes, task: AnyTask, path: FilePath) -> None:
        self._graph, self._task, self.path = graph, task, path
        self._start()

    def _start(self) -> None:
        try:
            self._session = open_session(self._graph)
        except ImportError:
            raise
        except Exception as error:  # the runtime's exceptions share no other base
            raise ModelFileError(f"{self.path}: ONNX Runtime cannot open this model ({error})") from error
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        self._required = {each.name: (each.shape, _DTYPES[each.type]) for each in inputs if each.type in _DTYPES}
        self._axes = {each.name: each.shape for each in outputs}
        self._states = {each.name: f"next_{each.name}" for each in inputs if f"next_{each.name}" in self._axes}
        self._names = [name for name in self._axes if name not in self._states.values()]
        self.causal = not self._required.keys().isdisjoint(self._states)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def checking(self) -> AbstractContextManager[None]:
        """Return a context that reports unexpected errors as ModelFileError, for a graph that does not fit its task."""
        return as_model_file_error(self.path, passing=Error)

    def predict(self, batch: Batch, decoding: Decoding) -> Outputs:
        return self._task.predict_exported(self, batch, decoding)

    def step(self, inputs: Inputs, state: RecurrentState | None = None) -> tuple[StepOutputs, RecurrentState]:
        arrays = feed(self._task.features, inputs) | (state or {})
        outputs, next_state = self.run(None, arrays)

        def output(name: str, **given: Array) -> Array:
            padded = {key: Rows(values, inputs.lengths).padded() for key, values in given.items()}
            return self._rows(name, arrays, self.run(None, arrays | padded)[0] if given else outputs).values

        return output, next_state

    def run(self, inputs: Inputs | None, given: Mapping[str, Array]) -> tuple[Outputs, RecurrentState]:
        """Run the ONNX graph once on `inputs` and the padded arrays `given`. Returns its outputs and next RNN state."""
        arrays = {**({} if inputs is None else feed(self._task.features, inputs)), **given}
        try:
            outputs = dict(zip(self._axes, self._session.run(None, arrays | self._zeros(arrays)), strict=True))
        except Exception as error:
            raise ModelFileError(f"{self.path}: ONNX Runtime failed on this model ({error})") from error
        return outputs, {name: outputs.pop(output) for name, output in self._states.items()}

    def _zeros(self, arrays: Outputs) -> Outputs:
        """Create zeros for the ONNX graph's required inputs that `arrays` lacks, such as the initial RNN state."""
        if not (missing := {name: kind for name, kind in self._required.items() if name not in arrays}):
            return {}
        given = self._required.keys() & arrays.keys()
        sizes = dict(pair for name in given for pair in zip(self._required[name][0], arrays[name].shape, strict=True))
        return {
            name: np.zeros([sizes.get(axis, axis) for axis in axes], dtype) for name, (axes, dtype) in missing.items()
        }

    def _rows(self, name: str, arrays: Outputs, outputs: Outputs) -> Rows:
        """Strip the padding from the ONNX output `name`, leaving each item's values with their length."""
        if len(axes := self._axes[name]) < 2 or isinstance(axes[1], int):
            return Rows.singles(outputs[name])
        return Rows.from_padded(outputs[name], (arrays | outputs)["lengths" if axes[1] == "time" else axes[1]])

    def outputs(self, batch: Batch, names: Sequence[str] | None = None) -> Outputs:
        """Run the ONNX graph on a batch of any size, targets included, and return the named or all outputs unpadded."""

        def compute(part: Batch) -> dict[str, Rows]:
            arrays = feed(self._task.features, part.inputs)
            outputs, _ = self.run(None, arrays | {name: rows.padded() for name, rows in part.targets.items()})
            return {name: self._rows(name, arrays, outputs) for name in names or self._names}

        return self.in_groups(batch, compute)

    def in_groups(self, batch: Batch, compute: Callable[[Batch], dict[str, Rows]], steps: int = _MAX_STEPS) -> Outputs:
        """Apply `compute` to length-sorted sub-batches of about `steps` padded tokens, and merge results in order."""
        if len(batch.inputs.lengths) == 1:
            return {name: rows.values for name, rows in compute(batch).items()}
        groups = list(_length_buckets(batch.inputs.lengths, min(steps, _MAX_STEPS)))
        pieces, inverse = [compute(batch.take(items)) for items in groups], np.concatenate(groups).argsort()
        joined = {name: _joined([piece[name] for piece in pieces]) for name in pieces[0]}
        for name, rows in joined.items():
            if len(rows.lengths) != len(inverse):
                raise ModelFileError(f"{self.path}: the output {name!r} does not have a row for each item")
        return {name: rows.take(inverse).values for name, rows in joined.items()}


def _length_buckets(lengths: Array, steps: int) -> Iterator[Array]:
    """Yield the indices of sub-batches of similar length, longest first, each of about `steps` padded tokens."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        longest: int = lengths.item(order[0])
        count = min(max(steps // max(longest, 1), 1), _MAX_ITEMS)
        yield order[:count]
        order = order[count:]


def _joined(parts: list[Rows]) -> Rows:
    return Rows(np.concatenate([part.values for part in parts]), np.concatenate([part.lengths for part in parts]))
