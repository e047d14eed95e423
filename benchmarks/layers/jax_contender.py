"""The layers in JAX: `jit` of `lax.scan`, with the input's projection hoisted out of the loop."""

from typing import Any

import numpy as np

from benchmarks.layers.cases import Contender, Problem


def jax_scan(problem: Problem) -> Contender:
    """Ragged rows are masked. The weights are arguments, already transposed, and nothing is copied in a timed call."""
    import jax  # only the suites that time JAX start its threads
    import jax.numpy as jnp

    case, sigmoid = problem.case, jax.nn.sigmoid

    def lstm(x: Any, h: Any, state: Any) -> Any:
        i, f, g, o = jnp.split(x + h, 4, -1)
        c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
        return sigmoid(o) * jnp.tanh(c), c

    def gru(x: Any, h: Any, state: Any) -> Any:
        (x_r, x_z, x_n), (h_r, h_z, h_n) = jnp.split(x, 3, -1), jnp.split(h, 3, -1)
        candidate = jnp.tanh(x_n + sigmoid(x_r + h_r) * h_n)
        return (candidate + sigmoid(x_z + h_z) * (state[0] - candidate),)

    cell = {"lstm": lstm, "gru": gru, "rnn": lambda x, h, state: (jnp.tanh(x + h),)}[case.cell]

    def direction(x: Any, mask: Any, weights: Any, reverse: bool) -> Any:
        input_weight, weight, input_bias, bias = weights
        hoisted = case.cell != "gru"  # whose reset gate multiplies the recurrent bias

        def step(state: Any, inputs: Any) -> Any:
            product = state[0] @ weight
            new = cell(inputs[0], product if hoisted else product + bias, state)
            if case.ragged:  # padding comes last, so zeroing the state there serves both directions
                new = tuple(each * inputs[1] for each in new)
            return new, new[0]

        projected = x @ input_weight + (input_bias + bias if hoisted else input_bias)
        zeros = (jnp.zeros((case.batch, case.hidden)),) * (2 if case.cell == "lstm" else 1)
        return jax.lax.scan(step, zeros, (projected, mask), reverse=reverse)[1]

    def compute(x: Any, weights: Any, mask: Any, gradient: Any) -> Any:
        def forward(x: Any, weights: Any) -> Any:
            outputs = [direction(x, mask, weights[at : at + 4], at > 0) for at in range(0, len(weights), 4)]
            return jnp.concatenate(outputs, -1)

        if not case.training:
            return [forward(x, weights)]
        output, backward = jax.vjp(forward, x, weights)
        of_x, of_weights = backward(gradient)
        return [output, of_x, *of_weights]

    def read(result: Any) -> list[np.ndarray]:
        return [np.array(each) for each in result[:2]] + [np.array(each).T for each in result[2:]]

    x, mask, gradient = (jnp.array(each.float().numpy()) for each in (problem.x, problem.mask, problem.gradient))
    weights = [jnp.array(each.detach().numpy().T) for each in problem.layer.parameters()]
    compiled = jax.jit(compute)
    return Contender(lambda: jax.block_until_ready(compiled(x, weights, mask, gradient)), read)
