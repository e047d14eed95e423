"""Schedules a recurrence's forward and backward passes, and lays out its saved activations and gradient buffers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from rnnkit.compiler import checkpoints
from rnnkit.compiler.differentiate import differentiate, reads_input, without_gradient_rules
from rnnkit.compiler.geometry import Geometry, cover
from rnnkit.compiler.graph import Graph, Node, concat, leaf, segments
from rnnkit.compiler.placement import weights_of
from rnnkit.compiler.schedule import outputs, schedule
from rnnkit.compiler.stages import Place, Weight
from rnnkit.kernels.memory import Arena


class Term(NamedTuple):
    """Some rows of a weight matrix, whose gradient is the sum over all tokens of delta times factor."""

    weight: Weight
    columns: int  # of the product's result, and so rows of the matrix
    depth: int
    delta: int  # the offset, in a row of deltas, of the gradient of those columns
    factor: Place  # on the tape, or in an input


class Training:
    """A recurrence's forward and backward schedules, with the layouts of the buffers that training needs.

    The tape holds saved activations, `deltas` the gradients of products, and `sums` those of other parameters.
    `varying` flags the inputs and then the contexts that need a gradient.
    """

    def __init__(self, graph: Graph, varying: tuple[bool, ...]) -> None:
        gradients, graph = differentiate(graph), without_gradient_rules(graph)
        flags = {"input": varying, "context": varying[len(graph.inputs) :]}
        direct = [
            (gradient, Place(f"{each.op} gradient", each.attr))
            for each, gradient in gradients.leaves.items()
            if each.op in flags and flags[each.op][each.attr]
        ]
        self.written = {place[:2] for _, place in direct}  # the gradients that the time loop itself writes
        self.parameters = {each.attr: gradient for each, gradient in gradients.leaves.items() if each.op == "parameter"}
        summed = [piece for gradient in self.parameters.values() for _, piece in segments(gradient)]
        self.sums, width = _laid_out("sums", summed)
        self.sums_stride = 3 * width  # the float32 partial sums are followed by their float64 totals
        self._lay_out_deltas(gradients.products)
        writes = [*self._deltas.items(), *self.sums.items(), *direct]

        limit = checkpoints.largest_small_size(graph)
        used = checkpoints.forward_values([*gradients.states, *(value for value, _ in writes)])
        history = checkpoints.history(graph, used, limit)
        replay_reads = checkpoints.replay_needs(graph, history, limit)[1]
        factors = [product.args[0] for product, _ in gradients.products if not reads_input(product)]
        self._tape, self.tape_stride = _laid_out(
            "tape", checkpoints.worth_saving([*used, *replay_reads], factors, limit)
        )
        self.forward = schedule(graph, [*self._tape.items(), *outputs(graph)], history)
        given = {piece: place.shifted(at) for whole, place in self._tape.items() for at, piece in segments(whole)}
        given |= {leaf("gradient", at, each.size): Place("gradient", at) for at, each in enumerate(graph.outputs)}
        self.backward = schedule(graph, writes, history, gradients.states, given | self._tape)

        self.terms = [term for product, gradient in gradients.products for term in self._terms(product, gradient)]
        rows = defaultdict(list)
        for (operand, start, stride, _), columns, depth, _, _ in self.terms:
            rows[operand].append(Geometry((columns, depth), (stride, 1), start))
        # The operands that get a gradient, and those of them of which each number is written exactly once.
        self.reached = {*rows, *self.parameters}
        self.covered = {*self.parameters, *(each for each in rows if cover(rows[each], graph.operands[each]))}
        # The inputs of whose gradient the first term writes all, and nothing is there before.
        firsts = {term.factor.number: term for term in self.terms[::-1] if term.factor.area == "input"}
        whole = {number for number, term in firsts.items() if term.depth == graph.inputs[number]}
        self.set_by_products = {number for number in whole if ("input gradient", number) not in self.written}

    def _lay_out_deltas(self, products: list[tuple[Node, Node]]) -> None:
        """Assign buffer offsets to the products' gradients. Products with an input reuse columns that others store."""
        whole = [gradient for product, gradient in products if not reads_input(product)]
        for gradient in (gradient for product, gradient in products if reads_input(product)):
            present = {piece for each in whole for _, piece in segments(each)}
            if missing := [piece for _, piece in segments(gradient) if piece not in present]:
                whole.append(gradient if len(missing) == len(segments(gradient)) else concat(missing))
        self._deltas, self.deltas_stride = _laid_out("deltas", whole)

    def _runs(self, gradient: Node) -> list[tuple[int, int, int]]:
        """List the runs of a product's gradient that lie together, as (first column, columns, offset in deltas)."""
        if gradient in self._deltas:
            return [(0, gradient.size, self._deltas[gradient].offset)]
        offsets = {piece: place.offset + at for value, place in self._deltas.items() for at, piece in segments(value)}
        runs: list[tuple[int, int, int]] = []
        for at, piece in segments(gradient):
            if runs and runs[-1][2] + runs[-1][1] == offsets[piece]:
                runs[-1] = runs[-1][0], runs[-1][1] + piece.size, runs[-1][2]
            else:
                runs.append((at, piece.size, offsets[piece]))
        return runs

    def _terms(self, product: Node, gradient: Node) -> Iterator[Term]:
        (groups, depth, columns, _), source = product.attr, product.args[0]
        factor = (
            Place("input", source.base.attr, source.geometry.offset) if reads_input(product) else self._tape[source]
        )
        for group, weight in enumerate(weights_of(product)):
            for column, width, offset in self._runs(gradient):
                rows = weight._replace(start=weight.start + column * weight.stride)
                yield Term(rows, width // groups, depth, offset + group * columns, factor.shifted(group * depth))


def _laid_out(area: str, values: Iterable[Node]) -> tuple[dict[Node, Place], int]:
    arena = Arena()
    places = {value: Place(area, 0, arena.take(value.size)) for value in dict.fromkeys(values)}
    return places, arena.stride()


training_of = cache(Training)
