"""Runs an exported file on a batch, and gives the outputs that the network's own head would."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from rnnkit.data.examples import FilePath
from rnnkit.data.modelfile import read_onnx
from rnnkit.errors import ModelFileError, OptionError, require
from rnnkit.features.batch import Array, Batch, Rows
from rnnkit.features.streams import Stream
from rnnkit.options import Decoding
from rnnkit.runtime.feeds import Feed, feed, padded, real_steps
from rnnkit.tasks.base import Outputs
from rnnkit.training.saved import Saved, understood

_MOST_ITEMS = 128
_MOST_STEPS = 4096  # in a call, padding included
_SCORES_AT_ONCE = 8_000_000
_FATAL_ONLY = 4  # the runtime's errors arrive as exceptions, and need not be printed as well


class Session:
    """`saved` is the model without its weights, which are the graph's."""

    def __init__(self, path: FilePath) -> None:
        self.path = path
        self._graph, state = read_onnx(path)
        with understood(path):
            self.saved = Saved.from_state(state)
        self._start()

    def _start(self) -> None:
        # ONNX Runtime's official builds send usage data to Microsoft unless this is set before they initialise.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        runtime = require("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        try:
            self._session = runtime.InferenceSession(self._graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # the runtime's exceptions share no other base
            raise ModelFileError(f"{self.path}: ONNX Runtime cannot open this model ({error})") from error
        required = (each for each in self._session.get_inputs() if not each.type.startswith("optional"))
        self._states = {each.name: each.shape[1] for each in required if each.name.startswith("state_")}
        self._outputs = {each.name: each.shape for each in self._session.get_outputs()}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def run(self, inputs: Feed) -> Outputs:
        """The graph's outputs by name."""
        try:
            return dict(zip(self._outputs, self._session.run(None, inputs), strict=True))
        except Exception as error:
            raise ModelFileError(f"{self.path}: ONNX Runtime failed on this model ({error})") from error

    def __call__(self, batch: Batch, decoding: Decoding) -> Outputs:
        task: Any = self.saved.task
        if task.name == "translate" or decoding.reconstruct or decoding.lm is not None:
            search = "--lm" if task.name == "transcribe" else "writing a translation or a reconstruction"
            raise OptionError(f"{self.path}: {search} needs PyTorch; use the model that this was exported from")
        outputs = self.outputs(batch)
        if task.name == "transcribe":
            return task.decode(outputs | _likeliest(outputs["log_probs"]), decoding)
        return outputs

    def outputs(self, batch: Batch) -> Outputs:
        """The graph's outputs for a batch of any size, in its order and without padding."""
        if isinstance(batch, Stream):
            state = self._blank_state(1)
            pieces = [self._part(part, state) for part in batch.parts(_MOST_STEPS)]
            return {name: np.concatenate([piece[name].values for piece in pieces]) for name in pieces[0]}
        if len(batch.inputs.lengths) == 1:
            return {name: rows.values for name, rows in self._part(batch, self._blank_state(1)).items()}
        groups = list(_alike(batch.inputs.lengths))
        pieces = [self._part(batch.take(items), self._blank_state(len(items))) for items in groups]
        back = np.concatenate(groups).argsort()
        return {name: _joined([piece[name] for piece in pieces]).take(back).values for name in pieces[0]}

    def _blank_state(self, items: int) -> Feed:
        return {name: np.zeros((items, size), np.float32) for name, size in self._states.items()}

    def _part(self, batch: Batch, state: Feed) -> dict[str, Rows]:
        """Each output with a row an item. A language model's `state` is brought up to date."""
        lengths = batch.inputs.lengths
        inputs = feed(self.saved.task.features, batch.inputs)
        targets = {name: padded(rows.values, lengths) for name, rows in batch.targets.items()}
        if "next" in targets:
            return {"log_probs": self._scored(inputs, targets["next"], state)}
        outputs = self.run(inputs | targets | state)
        counts = {"time": lengths} | inputs | outputs  # any other axis has its lengths in the value of its name
        found = {}
        for name, values in outputs.items():
            _, *axes = self._outputs[name]
            if not axes or isinstance(axes[0], int):
                found[name] = Rows.singles(values)
            elif (own := counts.get(axes[0])) is not None and not name.endswith("_log_probs"):
                found[name] = Rows(values[real_steps(own, values.shape[1])], own)
        return found

    def _scored(self, inputs: Feed, targets: Array, state: Feed) -> Rows:
        """A language model's log probabilities of `targets`, in windows, since a step scores the whole vocabulary."""
        lengths, (items, time) = inputs["lengths"], targets.shape
        window = max(_SCORES_AT_ONCE // (items * self._outputs["log_probs"][2]), 1)
        scores = np.empty(targets.shape, np.float32)
        for start in range(0, time, window):
            steps = slice(start, start + window)
            left = (lengths - start).clip(0, window)
            outputs = self.run({"tokens": inputs["tokens"][:, steps], "lengths": left} | state)
            state.update({name: outputs[f"next_{name}"] for name in state})
            scores[:, steps] = np.take_along_axis(outputs["log_probs"], targets[:, steps, None], 2)[..., 0]
        return Rows(scores[real_steps(lengths, time)], lengths)


def _alike(lengths: Array) -> Iterator[Array]:
    """The items in groups of like length, longest first, so that little of a call is padding."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        count = int(np.clip(_MOST_STEPS // max(lengths[order[0]], 1), 1, _MOST_ITEMS))
        yield order[:count]
        order = order[count:]


def _joined(parts: list[Rows]) -> Rows:
    return Rows(np.concatenate([part.values for part in parts]), np.concatenate([part.lengths for part in parts]))


def _likeliest(log_probs: Array) -> Outputs:
    from rnnkit.tasks.transcribe import CHOICES

    choices = np.argsort(-log_probs, axis=1, kind="stable")[:, :CHOICES]
    return {"choices": choices, "log_probs": np.take_along_axis(log_probs, choices, 1)}
