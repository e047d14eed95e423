"""An RNN and an LSTM, step by step in NumPy: forward, backward, and a check against rnnkit's compiled gradients.

Run it with `python examples/numpy_rnn.py`. Sequences are (time, batch, features). As in torch.nn, a step's
pre-activations are `x @ W.T + h @ U.T + b`. A name that starts with `d` is the gradient of the loss for that value.
"""

import numpy as np
import torch

import rnnkit


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


# 1. The RNN, forward. One step mixes the input with the previous state; the loop keeps every state.


def rnn_forward(xs, W, U, b):
    h = np.zeros((xs.shape[1], U.shape[1]))
    hs = []
    for x in xs:
        h = np.tanh(x @ W.T + h @ U.T + b)
        hs.append(h)
    return np.stack(hs)


# 2. The RNN, backward: backpropagation through time. A state is used twice, as an output and by the next step, so
# its gradient is a sum of two. The part from the future is multiplied by tanh's slope and by U at every step, which
# is why it vanishes or explodes.


def rnn_backward(dhs, xs, W, U, b):
    hs = rnn_forward(xs, W, U, b)
    dzs = np.zeros_like(hs)
    dh_future = 0
    for t in reversed(range(len(xs))):
        dh = dhs[t] + dh_future
        dzs[t] = dh * (1 - hs[t] ** 2)
        dh_future = dzs[t] @ U
    return linear_backward(dzs, xs, hs, W)


# 3. Every step shares the weights, so their gradients are sums over time and batch. These need no loop: once the
# gradients of the pre-activations are known, each is one large product. rnnkit's compiler does the same.


def linear_backward(dzs, xs, hs, W):
    previous_hs = np.concatenate([np.zeros_like(hs[:1]), hs[:-1]])
    return {
        "x": dzs @ W,
        "W": np.einsum("tbz,tbx->zx", dzs, xs),
        "U": np.einsum("tbz,tbh->zh", dzs, previous_hs),
        "b": dzs.sum(axis=(0, 1)),
    }


# 4. The LSTM, forward. It has a second state, the cell c, and three gates between 0 and 1: f is how much of the cell
# is kept, i how much of the candidate g is added, and o how much of the cell is shown.


def lstm_steps(xs, W, U, b):
    """Yields each step's output, and what the backward pass will need."""
    h = c = np.zeros((xs.shape[1], U.shape[1]))
    for x in xs:
        z_i, z_f, z_g, z_o = np.split(x @ W.T + h @ U.T + b, 4, axis=1)
        i, f, g, o = sigmoid(z_i), sigmoid(z_f), np.tanh(z_g), sigmoid(z_o)
        previous_c, c = c, f * c + i * g
        h = o * np.tanh(c)
        yield h, (i, f, g, o, previous_c, c)


def lstm_forward(xs, W, U, b):
    return np.stack([h for h, _ in lstm_steps(xs, W, U, b)])


# 5. The LSTM, backward. Two gradients now come from the future. The cell's is multiplied by f alone, with no matrix
# and no slope, so while the forget gate stays near 1 it travels back almost unchanged.


def lstm_backward(dhs, xs, W, U, b):
    hs, saved = zip(*lstm_steps(xs, W, U, b), strict=True)
    dzs = np.zeros((*xs.shape[:2], len(b)))
    dh_future = dc_future = 0
    for t in reversed(range(len(xs))):
        i, f, g, o, previous_c, c = saved[t]
        dh = dhs[t] + dh_future
        dc = dh * o * (1 - np.tanh(c) ** 2) + dc_future
        dz_i = dc * g * i * (1 - i)
        dz_f = dc * previous_c * f * (1 - f)
        dz_g = dc * i * (1 - g**2)
        dz_o = dh * np.tanh(c) * o * (1 - o)
        dzs[t] = np.concatenate([dz_i, dz_f, dz_g, dz_o], axis=1)
        dh_future = dzs[t] @ U
        dc_future = dc * f
    return linear_backward(dzs, xs, np.stack(hs), W)


# 6. The check. rnnkit is given only one forward step of each cell, and derives and compiles the rest. With the loss
# sum(hs * dhs), the gradient that arrives at the outputs is dhs.


def check(name, forward, backward):
    layer = rnnkit.nn.Recurrent(name, input_size=5, hidden_size=7)
    cell = layer.cells[0]
    x = torch.randn(20, 3, 5, requires_grad=True)
    dhs = torch.randn(20, 3, 7)
    leaves = {"x": x, "W": cell.input.weight, "U": cell.recurrent.weight, "b": cell.input.bias}

    hs, _ = layer(x)
    (hs * dhs).sum().backward()
    compiled = {"output": hs.detach(), **{key: leaf.grad for key, leaf in leaves.items()}}

    arrays = [leaf.detach().double().numpy() for leaf in leaves.values()]
    by_hand = {"output": forward(*arrays), **backward(dhs.double().numpy(), *arrays)}

    for key, values in by_hand.items():
        np.testing.assert_allclose(compiled[key], values, rtol=1e-4, atol=1e-4)
        print(f"{name:5}{key:7} agrees to {np.abs(compiled[key].numpy() - values).max():.0e}")


if __name__ == "__main__":
    torch.manual_seed(0)
    check("rnn", rnn_forward, rnn_backward)
    check("lstm", lstm_forward, lstm_backward)
