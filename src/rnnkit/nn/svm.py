"""Solves linear models on sparse features: a support vector machine for each label, or ridge regression."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rnnkit.batch import Array, Rows
from rnnkit.errors import OptionError
from rnnkit.kernels import svm
from rnnkit.kernels.calls import launch_parallel

_TOLERANCE = 3e-4  # a pass that raises the dual objective by a smaller fraction is the last
_MAX_PASSES = 200


class Sparse(NamedTuple):
    """A sparse matrix: the column indices in each row, a value for each index, and the number of columns."""

    indices: Rows
    values: Array
    columns: int

    def buffers(self, rows: int) -> list[Array]:
        """Check that the matrix is valid and has this many rows, and return it as the kernels read it."""
        indices, lengths = self.indices.values, self.indices.lengths
        shaped = lengths.shape == (rows,) and indices.shape == self.values.shape == (lengths.sum(),)
        if not shaped or (lengths < 0).any() or ((indices < 0) | (indices >= self.columns)).any():
            raise OptionError(f"expected a sparse matrix of {rows} rows and {self.columns} columns")
        offsets = np.append(0, lengths).cumsum(dtype=np.int64)
        return [offsets, np.ascontiguousarray(indices, np.int64), np.ascontiguousarray(self.values, np.float32)]


class Solver:
    """Minimises `|w|^2 / 2 + cost * sum(loss)` for each column of `targets`, on the inputs `items @ terms`.

    With `hinge` the targets are -1 and 1, and the loss is the squared hinge. Otherwise it is the squared error.
    The inputs are never multiplied out, since a word has dozens of features and occurs in many items.
    """

    def __init__(self, items: Sparse, terms: Sparse, targets: Array, hinge: bool) -> None:
        count, width = targets.shape
        self._inputs = items.buffers(count) + terms.buffers(items.columns)
        self._targets, self._hinge = np.ascontiguousarray(targets, np.float32), hinge
        self._weights = np.zeros((terms.columns, width), np.float32)
        self._duals, self._norms = np.zeros_like(self._targets), np.zeros(count, np.float32)
        launch_parallel(svm.squared_norms(), 1, self._norms, count, np.zeros(terms.columns, np.float32), *self._inputs)

    def solve(self, cost: float, positive: Array | float = 1.0, stop: Callable[[], bool] = bool) -> Array:
        """Return the weights (features, outputs), starting from the previous solution. `stop` can end it after a pass.

        `positive` multiplies the cost of each output's targets that are above 0.
        """
        (count, width), random = self._targets.shape, np.random.default_rng(0)
        slack = np.full((2, width), 0.5 / cost, np.float32)
        slack[1] /= positive
        state = self._weights, self._duals, width, np.zeros(width, np.float32)
        for _ in range(_MAX_PASSES):
            gains = np.zeros(count, np.float32)
            problem = random.permutation(count), count, self._norms, self._targets, slack, *self._inputs
            launch_parallel(svm.descend(hinge=self._hinge), 1, gains, *state, *problem)
            objective = np.einsum("ij,ij->", self._duals, self._targets) / 2  # its value at the optimum
            if gains.sum() <= _TOLERANCE * objective or stop():
                break
        return self._weights.copy()
