"""A task's whole network as one graph: encoder -> recurrent stack -> deep output -> head."""

from typing import Any

from rnnkit.data.examples import FilePath
from rnnkit.data.modelfile import KEY, state_as_text
from rnnkit.export import heads, text
from rnnkit.export.blocks import Encoded, Steps, linear
from rnnkit.export.builder import graph_input, graph_output, op
from rnnkit.export.files import write_graph
from rnnkit.export.recurrent import State, recurrent, state_inputs, state_outputs
from rnnkit.networks.network import Network
from rnnkit.tasks.base import Task
from rnnkit.training.saved import Saved


def export_network(saved: Saved, network: Network, path: FilePath) -> None:
    """`network` is on the CPU and in evaluation mode. All else of the model goes into the file's metadata."""
    metadata = {KEY: state_as_text(saved._replace(weights={}).state())}
    write_graph(path, lambda: _build(saved.task, network), saved.int8, metadata)


def _build(task: Task[Any, Any], network: Network) -> None:
    encoded = _encoded(task, network.encoder)
    stepwise = task.name in ("lm", "music")
    states, final = _read(network, encoded.steps, state_inputs(network.stack) if stepwise else None)
    _HEADS[task.name](network.head, states, encoded)
    if stepwise:
        state_outputs(network.stack, final)


def _encoded(task: Task[Any, Any], encoder: Any) -> Encoded:
    tokens = Steps(graph_input("tokens", "int64", "batch", "time"), graph_input("lengths", "int64", "batch"))
    if isinstance(encoder, text.SymbolEncoder):
        return Encoded(Steps(text.symbol_vectors(encoder, tokens.data), tokens.lengths))
    return text.hashed(encoder, task.features, tokens)


def _read(network: Network, steps: Steps, initial: State | None) -> tuple[Steps, State]:
    (states, lengths), final = recurrent(network.stack, steps, initial)
    for layer in network.deep:
        states = op.Relu(linear(layer, states))
    return Steps(states, lengths), final


def _next_token(head: Any, states: Steps, _: Encoded) -> None:
    graph_output("log_probs", heads.next_token(head, states.data), ("batch", "time", len(head.bias)))


_HEADS: dict[str, Any] = {"tag": heads.tags, "classify": heads.items, "regress": heads.items, "keywords": heads.keywords, "lm": _next_token}
