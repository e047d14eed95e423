"""Formats a compiled RNN cell as text for `Recurrent.explain`: its graph, its schedule, its LLVM IR or its assembly."""

from typing import Literal

from rnnkit.compiler import emit, schedule
from rnnkit.compiler.differentiate import Gradients
from rnnkit.compiler.graph import Graph, Node, walk
from rnnkit.compiler.training import training_of
from rnnkit.errors import OptionError
from rnnkit.kernels import jit

Stage = Literal["graph", "schedule", "llvm", "assembly"]


def _describe(value: Node, names: dict[Node, str]) -> str:
    arguments = [names[arg] for arg in value.args]
    match value.op:
        case "constant":
            return repr(value.value)
        case "slice":
            return f"{arguments[0]}[{value.start}:{value.start + value.width}]"
        case "product":
            columns = f"[:, {value.attr.start}:]" if value.attr.start else ""
            return f"{arguments[0]} @ operand{value.attr.operand}{columns}{'' if value.attr.backward else '.T'}"
        case "parameter":
            return f"operand{value.attr}"
    return f"{value.op}({', '.join(arguments)})" if arguments else f"{value.op}{value.attr}"


def _listing(sections: dict[str, dict[str, Node]]) -> list[str]:
    names: dict[Node, str] = {}
    lines = []
    for title, results in sections.items():
        lines.append(f"{title}:")
        for value in walk(results.values(), names.__contains__):
            if value not in names and value.args:
                lines.append(f"  v{len(names)} = {_describe(value, names)}".ljust(56) + f" # width {value.width}")
                names[value] = f"v{len(names)}"
            names.setdefault(value, _describe(value, names))
        lines += [f"  {label}: {names[value]}" for label, value in results.items()]
    return lines


def _graph(graph: Graph, gradients: Gradients) -> list[str]:
    backward = {f"gradient of state{number}": value for number, value in enumerate(gradients.states)}
    backward |= {f"gradient of operand{number}": value for number, value in gradients.parameters.items()}
    for product, value in gradients.products.items():
        backward[f"gradient of the product with operand{product.attr.operand} from column {product.attr.start}"] = value
    forward = {f"new state{number}": value for number, value in enumerate(graph.states)}
    return _listing({"forward": forward, "backward": backward})


def _stages(plan: schedule.Schedule) -> list[str]:
    lines = [f"  for many steps at once: product {each.shape[0]} x {each.shape[1]}" for each in plan.hoisted]
    for stage in plan.stages:
        if isinstance(stage, schedule.Product):
            lines.append(f"  each step: product {stage.shape[0]} x {stage.shape[1]}")
        else:
            areas = ", ".join(dict.fromkeys(place.area for _, place in stage.writes))
            lines.append(f"  each step: loop over {stage.width} units, writing {areas}")
    return lines


def explain(graph: Graph, stage: Stage) -> str:
    training = training_of(graph)
    if stage == "graph":
        return "\n".join(_graph(graph, training.gradients))
    lines = []
    for title, plan in (("forward", training.forward), ("backward", training.backward)):
        kernel = emit.scan(schedule=plan)
        if stage == "schedule":
            lines += [f"{title}:", *_stages(plan)]
        elif stage in ("llvm", "assembly"):
            lines += [f"; {title}", kernel.text if stage == "llvm" else jit.assembly(kernel.text, kernel.target)]
        else:
            raise OptionError(f"the stages are graph, schedule, llvm and assembly, not {stage!r}")
    return "\n".join(lines)
