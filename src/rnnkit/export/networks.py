"""A task's whole network as one graph: encoder -> recurrent stack -> deep output -> head."""

from typing import Any

from rnnkit.data.examples import FilePath
from rnnkit.export import decoder, heads, music, text
from rnnkit.export.blocks import Encoded, Steps, apply
from rnnkit.export.builder import graph_input, op
from rnnkit.export.files import write_graph
from rnnkit.export.media import media
from rnnkit.export.reader import reader
from rnnkit.export.recurrent import recurrent, state_inputs, state_outputs
from rnnkit.features.frames import FrameFeatures
from rnnkit.features.text import TextFeatures
from rnnkit.networks.network import Network
from rnnkit.training.saved import Saved


def export_network(saved: Saved, network: Network, path: FilePath) -> None:
    """`network` is on the CPU and in evaluation mode. All else of the model goes into the file's metadata."""
    write_graph(path, lambda: _build(saved, network), saved.int8, saved._replace(weights={}).state())


def _build(saved: Saved, network: Network) -> None:
    task: Any = saved.task
    encoder: Any = network.encoder
    head: Any = network.head
    stepwise = task.name in ("lm", "music", "transcribe") and not saved.options.bidirectional

    def stack(steps: Steps) -> Steps:
        (states, lengths), final = recurrent(network.stack, steps, state_inputs(network.stack) if stepwise else None)
        if stepwise:
            state_outputs(network.stack, final)
        for layer in network.deep:
            states = op.Relu(apply(layer, states))
        return Steps(states, lengths)

    def read() -> tuple[Steps, Encoded]:
        encoded = _encoded(task, encoder, stepwise)
        return stack(encoded.steps), encoded

    match task.name:
        case "tag":
            heads.tags(head, *read())
        case "classify" | "regress":
            heads.items(head, *read())
        case "keywords":
            heads.keywords(head, *read())
        case "lm":
            heads.next_token(head, read()[0])
        case "transcribe":
            heads.alignments(head, read()[0])
        case "music":
            music.next_event(head, task.features, read()[0])
        case "embed" if task.target is None:
            decoder.frame_coder(head, read()[0])
        case "translate" | "embed":
            decoder.translator(head, read)
        case "answer":
            reader(encoder, head, task.features, stack)
        case _:
            raise TypeError(f"no graph is defined for {task.name}")


def _encoded(task: Any, encoder: Any, stepwise: bool) -> Encoded:
    if task.name == "music":
        return Encoded(music.notes(encoder))
    if isinstance(task.features, FrameFeatures):
        return Encoded(media(encoder, task.features.framer, stepwise))
    tokens = Steps(graph_input("tokens", "int64", "batch", "time"), graph_input("lengths", "int64", "batch"))
    if isinstance(task.features, TextFeatures):
        return text.hashed(encoder, task.features, tokens)
    return Encoded(Steps(text.symbol_vectors(encoder, tokens.data), tokens.lengths), words=tokens.data)
