"""Schedules an RNN cell's forward and backward passes, and lays out its saved activations and gradient buffers."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from rnnkit.compiler.differentiate import differentiate
from rnnkit.compiler.graph import Graph, Node, concat, is_layer_input, node, segments
from rnnkit.compiler.schedule import Place, outputs, schedule
from rnnkit.kernels.memory import Arena


class Run(NamedTuple):
    """A range of columns of a matmul's output gradient that is stored contiguously, at `offset` in a buffer's row."""

    column: int
    width: int
    offset: int


class Training:
    """An RNN cell's forward and backward schedules, with the layouts of the buffers that training needs.

    `tape` holds saved activations, `deltas` the gradients of matmul outputs, and `sums` those of vector parameters.
    """

    def __init__(self, graph: Graph) -> None:
        self.gradients = gradients = differentiate(graph)
        spans = defaultdict(list)
        for product in gradients.products:
            spans[product.attr.operand].append((product.attr.start, product.attr.start + product.args[0].width))
        # The operands that get a gradient, and those of them of which each number is written exactly once.
        self.reached = {*spans, *gradients.parameters}
        self.tiled = {*gradients.parameters, *(n for n in spans if _tile(spans[n], graph.operands[n][1]))}

        self.input_products = [product for product in gradients.products if is_layer_input(product.args[0])]
        # Whether the first of them writes all of the input's gradient, which otherwise starts at zero.
        self.input_covered = any(each.args[0].width == graph.inputs[0] for each in self.input_products[:1])

        self.tape, self.tape_stride = _laid_out("tape", gradients.saved)
        summed = [piece for gradient in gradients.parameters.values() for _, piece in segments(gradient)]
        self.sums, width = _laid_out("sums", summed)
        self.sums_stride = 3 * width  # the float32 partial sums are followed by their float64 totals
        self._lay_out_deltas()

        self.forward = schedule(graph, "state", graph.states, {}, [*self.tape.items(), *outputs(graph)])
        given = {piece: place.shifted(at) for whole, place in self.tape.items() for at, piece in segments(whole)}
        for number, output in enumerate(graph.outputs):
            given[node("gradient", (), output.width, number)] = Place("gradient", number)
        self.backward = schedule(graph, "carry", gradients.states, given, [*self.deltas.items(), *self.sums.items()])

    def _lay_out_deltas(self) -> None:
        """Assign buffer offsets to the matmuls' output gradients. Input matmuls reuse columns that others store."""
        gradients = self.gradients
        borrowing = [each for each in self.input_products if each.attr.operand in self.tiled]
        whole = [gradient for product, gradient in gradients.products.items() if product not in borrowing]
        for product in borrowing:
            present = {piece for gradient in whole for _, piece in segments(gradient)}
            if missing := [piece for _, piece in segments(gradients.products[product]) if piece not in present]:
                whole.append(concat(missing))
        self.deltas, self.deltas_stride = _laid_out("deltas", whole + ([gradients.input] if gradients.input else []))

        offsets = {piece: place.offset + at for value, place in self.deltas.items() for at, piece in segments(value)}
        self.runs: dict[Node, list[Run]] = {}
        for product, gradient in gradients.products.items():
            runs = self.runs[product] = []
            for at, piece in segments(gradient):
                offset = self.deltas[gradient].offset + at if gradient in self.deltas else offsets[piece]
                if runs and runs[-1].offset + runs[-1].width == offset:
                    runs[-1] = runs[-1]._replace(width=runs[-1].width + piece.width)
                else:
                    runs.append(Run(at, piece.width, offset))


def _tile(spans: list[tuple[int, int]], width: int) -> bool:
    starts, stops = zip(*sorted(spans), strict=True)
    return (*starts, width) == (0, *stops)


def _laid_out(area: str, values: Iterable[Node]) -> tuple[dict[Node, Place], int]:
    arena = Arena()
    places = {value: Place(area, 0, arena.take(value.width)) for value in dict.fromkeys(values)}
    return places, arena.stride()


training_of = cache(Training)
