"""The head of `lm`, a softmax over the vocabulary at each time step, and the compiled sampler."""

from typing import cast

import torch
from torch import Tensor, nn

from rnnkit.batch import Array, Batch
from rnnkit.cells import Cell
from rnnkit.inputs.text.encoder import TokenEncoder
from rnnkit.inputs.text.vocabulary import UNKNOWN
from rnnkit.kernels.precision import Precision
from rnnkit.network.base import Encode, Encoded, EncoderOutput, GraphInterface, Head, Loss
from rnnkit.network.network import Network
from rnnkit.nn import Linear, Ragged, Recurrent, cross_entropy, embedding_bag, linear
from rnnkit.nn.sampler import Sampler

_NEGATIVES = 1500  # expected negatives per batch in sampled softmax, which a vocabulary of over twice this size uses
_LOGITS_AT_ONCE = 8_000_000


class NextTokenHead(Head):
    """The language model's head: a softmax over the vocabulary that predicts the next token, with cross-entropy.

    The bias starts as the logarithm of `counts`, the tokens' frequencies in training. With `tied`, the output weights
    are that encoder's embeddings (Press and Wolf 2017), after a projection if the sizes differ.
    """

    prediction_batch_tokens = 4096  # small, since each token has a logit for the whole vocabulary
    streams = True
    _seen_once: Tensor
    _sampling_probs: Tensor | None

    def __init__(self, size: int, counts: Array, tied: TokenEncoder | None) -> None:
        super().__init__()
        frequencies = torch.as_tensor(counts + 1.0).float()
        self._tied = (tied,)  # in a tuple, so that the embeddings are registered, and saved, once
        self.weights = None if tied else nn.Parameter(torch.randn(len(counts), size) * 0.3 * size**-0.5)
        self.projection = Linear(size, tied.output_size, bias=False) if tied and size != tied.output_size else None
        self.bias = nn.Parameter((frequencies / frequencies.mean()).log())
        self.register_buffer("_seen_once", torch.as_tensor(counts == 1), persistent=False)
        probs = _sampling_probs(frequencies) if len(counts) > 2 * _NEGATIVES else None
        self.register_buffer("_sampling_probs", probs, persistent=False)

    def _factors(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The projected states and the output weights, such that the logits are `states @ weights.T + bias`."""
        weights = self.weights if self._tied[0] is None else self._tied[0].embeddings
        assert weights is not None
        return states if self.projection is None else self.projection(states), weights

    def logits(self, states: Tensor) -> Tensor:
        return linear(*self._factors(states), self.bias)

    def loss(self, encoder_output: EncoderOutput, batch: Batch) -> Loss:
        states, targets = encoder_output.states.data, torch.as_tensor(batch.targets["next"].values)
        if self.training:  # tokens seen once stand in for unseen ones, which trains the unknown symbol's probability
            targets = targets.masked_fill(self._seen_once[targets] & (torch.rand(len(targets)) < 0.5), UNKNOWN)
        if self.training and self._sampling_probs is not None:
            return Loss(self._sampled_loss(states, targets, self._sampling_probs), len(targets))
        return Loss(cross_entropy(self.logits(states), targets).sum(), len(targets))

    def _sampled_loss(self, states: Tensor, targets: Tensor, probs: Tensor) -> Tensor:
        """Sampled softmax, with one set of negatives for the batch and logits minus their log sampling probabilities.

        That is the likelihood of the target given the set, and the full softmax's optimum is also its optimum
        (importance sampling: Bengio and Senecal 2008).
        """
        states, weights = self._factors(states)
        bias = self.bias - probs.log()
        drawn = torch.rand(len(probs)) < probs
        negatives, target_drawn = drawn.nonzero()[:, 0], drawn[targets]
        columns = (drawn.cumsum(0) - 1)[targets] * target_drawn
        negative_weights = embedding_bag(weights, negatives)
        losses = cross_entropy(linear(states, negative_weights, bias.index_select(0, negatives)), columns)
        # A target that was not drawn was scored as token 0. With margin = its own logit - that of token 0, adding it
        # to the softmax gives the loss log(1 + exp(loss of token 0 - margin)).
        rows = (~target_drawn).nonzero()[:, 0]
        undrawn = targets[rows]
        pairs = torch.stack([undrawn, torch.zeros_like(undrawn)], 1).ravel()
        signs = torch.tensor([1.0, -1.0]).repeat(len(rows))
        differences = embedding_bag(weights, pairs, torch.full_like(undrawn, 2), signs)
        margins = (states.index_select(0, rows) * differences).sum(1) + bias.index_select(0, undrawn) - bias[0]
        return (losses * target_drawn).sum() + nn.functional.softplus(losses.index_select(0, rows) - margins).sum()

    def predict(self, encoder_output: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        rows = _LOGITS_AT_ONCE // len(self.bias) + 1
        targets = torch.as_tensor(batch.targets["next"].values)
        parts = zip(encoder_output.states.data.split(rows), targets.split(rows), strict=True)
        return {"log_probs": -torch.cat([cross_entropy(self.logits(states), tokens) for states, tokens in parts])}

    def validation_loss(self, encoder_output: EncoderOutput, batch: Batch, outputs: dict[str, Tensor]) -> Loss:
        return Loss(-outputs["log_probs"].sum(), len(outputs["log_probs"]))

    def step_output(self, name: str, encoder_output: EncoderOutput, **given: Tensor) -> Tensor:
        return self.logits(encoder_output.states.data).log_softmax(-1)

    def declare_outputs(self, graph: GraphInterface, encode: Encode) -> None:
        """Declare the ONNX output `log_probs`: the next-token distribution at every time step."""
        states = graph.padded(*encode()[0].states, "time")
        graph.output("log_probs", self.logits(states).log_softmax(-1), "batch", "time")


def _sampling_probs(frequencies: Tensor) -> Tensor:
    """Return each token's probability of being drawn as a negative in sampled softmax. They sum to `_NEGATIVES`."""
    probs = frequencies**0.75
    for _ in range(20):
        probs = (probs * (_NEGATIVES / probs.sum())).clamp(max=1)
    probs[0] = 1  # `_sampled_loss` relies on token 0 always being drawn
    return probs


def compiled_sampler(network: Network, precision: Precision) -> Sampler:
    """Freeze a language model into a sampler whose whole loop is machine code."""
    encoder, stack = cast(TokenEncoder, network.encoder), network.stack
    size = (encoder if stack is None else stack).output_size
    readout = Recurrent(lambda _, symbols: _Readout(network, symbols), size, len(encoder.embeddings))
    layers = [layer.freeze(precision) for layer in (stack, readout) if layer is not None]
    return Sampler(encoder.embeddings * encoder.gain, layers)


class _Readout(Cell):
    """The layers from hidden state to logits, wrapped as a stateless `Cell` so that the sampler can compile them."""

    def __init__(self, network: Network, symbols: int) -> None:
        super().__init__(state_sizes=(symbols,))
        self.network = network

    def forward(self, x: Tensor, logits: Tensor) -> Tensor:
        steps = Ragged(x, Tensor())
        return cast(NextTokenHead, self.network.head).logits(self.network.finish(steps, Encoded(steps)).states.data)
