import pytest

from rnnkit.compiler import driver
from rnnkit.kernels import adamw, bags, crf, dense, jit, pooling, sampling, softmax
from rnnkit.kernels.target import TARGETS

KERNELS = {
    "drive": (driver.drive, {}),
    "sum_squares": (adamw.sum_squares, {}),
    "update": (adamw.update, {}),
    "sum_bags": (bags.sum_bags, {}),
    "merge_rows": (bags.merge_rows, {}),
    "prepare": (crf.prepare, {}),
    "infer": (crf.infer, {"vectors": 2}),
    "likelihood": (crf.likelihood, {"vectors": 2}),
    "transition_gradient": (crf.transition_gradient, {}),
    "affine": (dense.affine, {"precision": "float32"}),
    "affine_unpacked": (dense.affine_unpacked, {"transposed": True}),
    "parameter_gradients": (dense.parameter_gradients, {"precision": "float32"}),
    "generate": (sampling.generate, {}),
    "maxima": (pooling.maxima, {}),
    "pooled_gradients": (pooling.gradients, {}),
    "losses": (softmax.losses, {}),
    "gradients": (softmax.gradients, {}),
}


@pytest.mark.parametrize("name", KERNELS)
def test_compiles_to_neon_vectors(name):
    kernel, fixed = KERNELS[name]
    code = jit.assembly(kernel(TARGETS["neon"], **fixed).text, TARGETS["neon"])
    assert ".4s" in code or "\tq0" in code
