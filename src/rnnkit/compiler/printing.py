"""Formats a compiled RNN cell as text for `Recurrent.explain`: its graph, its schedule, its LLVM IR or its assembly."""

from collections.abc import Iterable
from typing import Literal

from rnnkit.compiler import emit
from rnnkit.compiler.differentiate import differentiate, without_gradient_rules
from rnnkit.compiler.geometry import coefficients
from rnnkit.compiler.graph import Graph, Node, walk
from rnnkit.compiler.lowering import lower
from rnnkit.compiler.stages import Cumsum, Product, Schedule
from rnnkit.compiler.stages import Stage as Work
from rnnkit.compiler.training import training_of
from rnnkit.errors import OptionError
from rnnkit.kernels import jit

Stage = Literal["graph", "schedule", "llvm", "assembly"]


def _sizes(sizes: Iterable[int]) -> str:
    """Format sizes as "4 x 64", with n for the length of the free axis."""
    pairs = map(coefficients, sizes)
    return (
        " x ".join(f"{multiple}n".removeprefix("1" * (multiple == 1)) if multiple else str(n) for n, multiple in pairs)
        or "1"
    )


def _describe(value: Node, names: dict[Node, str]) -> str:
    arguments = [names[arg] for arg in value.args]
    match value.op:
        case "constant":
            return repr(value.value)
        case "view":
            return f"{arguments[0]} from {_sizes([value.attr.offset])}, strides {_sizes(value.attr.strides)}"
        case "product":
            return f"{arguments[0]} @ {arguments[1]}{'' if value.attr.backward else '.T'}"
        case "sum" | "max" | "cumsum":
            arguments.append(str(value.attr))
    return f"{value.op}({', '.join(arguments)})" if arguments else f"{value.op}{value.attr}"


def _listing(sections: dict[str, dict[str, Node]]) -> list[str]:
    names: dict[Node, str] = {}
    lines = []
    for title, results in sections.items():
        lines.append(f"{title}:")
        for value in walk(results.values(), lambda each: () if each in names else each.args):
            if value.base.op == "constant":
                names[value] = repr(value.base.value)
            if value not in names and value.args:
                lines.append(f"  v{len(names)} = {_describe(value, names)}".ljust(56) + f" # {_sizes(value.shape)}")
                names[value] = f"v{len(names)}"
            elif value not in names:
                names[value] = _describe(value, names)
        lines += [f"  {label}: {names[value]}" for label, value in results.items()]
    return lines


def _graph(graph: Graph) -> list[str]:
    gradients, graph = differentiate(graph), without_gradient_rules(graph)
    forward = {f"new state{number}": value for number, value in enumerate(graph.states)}
    forward |= {f"output{number}": value for number, value in enumerate(graph.outputs)}
    backward = {f"gradient of state{number}": value for number, value in enumerate(gradients.states)}
    backward |= {f"gradient of {each.op}{each.attr}": value for each, value in gradients.leaves.items()}
    backward |= {f"gradient of product {number}": value for number, (_, value) in enumerate(gradients.products)}
    return _listing({"forward": forward, "backward": backward})


def _stage(stage: Work) -> str:
    if isinstance(stage, Product | Cumsum):
        return f"{type(stage).__name__.lower()} {_sizes(stage.shape)}"
    areas = dict.fromkeys(each.access.place.area for each in stage.writes)
    return f"loop over {_sizes(stage.shape)} units, writing {', '.join(areas)}"


def _passes(plan: Schedule) -> list[str]:
    lines = []
    for work in plan.passes:
        when = "each step" if work.phase.in_time else "for many steps at once"
        when += ", one sequence at a time" * work.by_sequence + f", in {work.tiles} tiles" * (work.tiles > 1)
        lines.append(f"  {when}:")
        lines += [f"    replayed from a checkpoint: {_stage(each)}" for each in work.replay]
        lines += [f"    {_stage(each)}" for each in work.stages]
    return lines


def explain(traced: Graph, stage: Stage) -> str:
    graph = lower(traced).graph
    if stage == "graph":
        return "\n".join(_graph(graph))
    training = training_of(graph, (True,) + (False,) * (len(graph.inputs) - 1 + len(graph.contexts)))
    lines = []
    for title, plan in (("forward", training.forward), ("backward", training.backward)):
        kernel = emit.run_chunk(schedule=plan)
        if stage == "schedule":
            lines += [f"{title}:", *_passes(plan)]
        elif stage in ("llvm", "assembly"):
            lines += [f"; {title}", kernel.text if stage == "llvm" else jit.assembly(kernel.text, kernel.target)]
        else:
            raise OptionError(f"the stages are graph, schedule, llvm and assembly, not {stage!r}")
    return "\n".join(lines)
