"""The linear solver reaches the optimum that scikit-learn finds."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC

import rnnkit
from rnnkit.batch import Rows
from rnnkit.nn import svm
from rnnkit.nn.svm import Solver, Sparse


def sparse(matrix):
    rows, columns = matrix.nonzero()
    return Sparse(Rows(columns, np.bincount(rows, minlength=len(matrix))), matrix[rows, columns], matrix.shape[1])


@pytest.fixture
def factors(monkeypatch):
    monkeypatch.setattr(svm, "_TOLERANCE", 1e-10)
    random = np.random.default_rng(0)
    return [random.normal(size=shape) * (random.random(shape) < 0.15) / 2 for shape in ((80, 30), (30, 40))]


@pytest.mark.parametrize("width", [1, 19])
def test_each_label_gets_its_support_vector_machine(factors, width):
    targets = np.random.default_rng(1).choice([-1, 1], (80, width))
    solver, positive = Solver(*map(sparse, factors), targets, hinge=True), np.linspace(2, 3, width)
    solver.solve(0.05)  # a warm start changes nothing
    weights = solver.solve(0.5, positive)
    for column in 0, width - 1:
        oracle = LinearSVC(C=0.5, fit_intercept=False, tol=1e-8, class_weight={1: positive[column]}, dual=False)
        expected = oracle.fit(factors[0] @ factors[1], targets[:, column]).coef_[0]
        np.testing.assert_allclose(weights[:, column], expected, atol=1e-3)


def test_without_the_hinge_it_is_ridge_regression(factors):
    targets = np.random.default_rng(1).normal(size=(80, 3))
    expected = Ridge(alpha=1.0, fit_intercept=False).fit(factors[0] @ factors[1], targets).coef_.T
    np.testing.assert_allclose(Solver(*map(sparse, factors), targets, hinge=False).solve(0.5), expected, atol=1e-3)


def test_matrices_that_do_not_fit_are_refused(factors):
    items, terms = map(sparse, factors)
    for pair, count in ((items, terms), 79), ((items, terms._replace(columns=5)), 80), ((items, items), 80):
        with pytest.raises(rnnkit.OptionError, match="sparse matrix"):
            Solver(*pair, np.ones((count, 1)), hinge=True)
