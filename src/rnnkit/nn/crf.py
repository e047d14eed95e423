"""A linear-chain conditional random field over ragged batches."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.autograd.function import once_differentiable

from rnnkit.errors import DataError, OptionError
from rnnkit.kernels import crf, products
from rnnkit.kernels.calls import as_buffer, can_use_kernel, launch_parallel, save, saved
from rnnkit.kernels.kernel import Argument
from rnnkit.kernels.launch import parts_for
from rnnkit.kernels.memory import empty, workspace
from rnnkit.nn.crf_reference import Lattice
from rnnkit.nn.ragged import Ragged, checked_lengths
from rnnkit.symbolic import Symbolic


class Decoded(NamedTuple):
    """The result of CRF decoding: each token's tag on the Viterbi path, and that tag's marginal probability."""

    tags: Tensor
    confidences: Tensor


class CRF(torch.nn.Module):
    """A linear-chain conditional random field (Lafferty et al. 2001) on a network's scores (Huang, Xu and Yu 2015).

        score(y) = sum of emissions[t, y_t] + sum of transitions[y_(t-1), y_t];  p(y) = exp(score(y)) / Z

    Every path leaves from and returns to a boundary, whose scores are the last row and column of the parameter
    `transitions` (tags + 1, tags + 1), which is initialised to zero. The constructor's arguments `start` (tags,),
    `transitions` (from, to) and `end` (tags,) are masks of what is legal. Emissions are (tokens, tags).
    """

    allowed: Tensor

    def __init__(
        self,
        num_tags: int,
        *,
        start: ArrayLike | None = None,
        transitions: ArrayLike | None = None,
        end: ArrayLike | None = None,
    ) -> None:
        super().__init__()
        if num_tags < 1:
            raise OptionError(f"expected at least one tag, got {num_tags}")
        self.num_tags = num_tags
        self.transitions = torch.nn.Parameter(torch.zeros(num_tags + 1, num_tags + 1))
        allowed = torch.ones_like(self.transitions, dtype=torch.bool)
        for mask, place in (start, allowed[-1, :-1]), (transitions, allowed[:-1, :-1]), (end, allowed[:-1, -1]):
            if mask is not None:
                legal = torch.as_tensor(mask)
                if legal.shape != place.shape or legal.dtype is not torch.bool:
                    got = f"{legal.dtype} of shape {tuple(legal.shape)}"
                    raise OptionError(f"expected a boolean mask of shape {tuple(place.shape)}, got {got}")
                place.copy_(legal)
        self.register_buffer("allowed", allowed, persistent=False)

    def extra_repr(self) -> str:
        return f"num_tags={self.num_tags}"

    def loss(self, emissions: Ragged, tags: Tensor) -> Tensor:
        """Compute the negative log-likelihood of `tags`, summed over sequences. They are legal, int64 (tokens,)."""
        batch = _Batch(self, emissions)
        if tags.shape != batch.data.shape[:1] or tags.dtype is not torch.int64:
            got = f"{tags.dtype} of shape {tuple(tags.shape)}"
            raise OptionError(f"expected an int64 tag for each of {len(batch.data)} tokens, got {got}")
        compiled = can_use_kernel(tags, dtype=torch.int64) and batch.compiled
        if not all(0 <= tag < self.num_tags for tag in set(tags.tolist())):
            raise OptionError(f"expected tags from 0 to {self.num_tags - 1}, got {tags.min()} to {tags.max()}")
        if compiled:
            differentiated = torch.is_grad_enabled() and (batch.data.requires_grad or batch.transitions.requires_grad)
            loss = _Likelihood.apply(batch.data, batch.transitions, batch, tags.contiguous(), differentiated)
        else:
            loss = batch.lattice().loss(tags)
        if not loss.item() < Lattice.IMPOSSIBLE:
            sources, targets = batch.lattice().moves(tags)
            illegal = (~self.allowed[sources, targets]).nonzero()
            if len(illegal):
                names = [*(f"tag {tag}" for tag in range(self.num_tags)), "the boundary"]
                source, target = names[sources[illegal[0]]], names[targets[illegal[0]]]
                raise DataError(f"the tags to learn go from {source} to {target}, which the CRF's masks forbid")
        return loss

    def decode(self, emissions: Ragged) -> Decoded:
        """Find the most probable legal tags by Viterbi decoding, with their marginals. Not differentiable."""
        if isinstance(emissions.data, Symbolic):
            return emissions.data.translate(CRF.decode, self, emissions)
        batch = _Batch(self, emissions)
        if not batch.compiled:
            tags = batch.lattice().viterbi()
            return Decoded(tags, batch.marginals().gather(1, tags[:, None])[:, 0])
        tokens = batch.data.shape[0]
        decoded = Decoded(torch.empty(tokens, dtype=torch.int64, device="cpu"), empty(tokens))
        batch.infer(decoded.confidences, decoded.tags)
        return decoded

    def marginals(self, emissions: Ragged) -> Ragged:
        """Compute the probability of each tag at each token, over all legal tag sequences. Not differentiable."""
        return emissions._replace(data=_Batch(self, emissions).marginals())


class _Batch:
    """A validated batch of CRF emission scores, with the transitions and sizes that the CRF kernels need."""

    def __init__(self, layer: CRF, emissions: Ragged) -> None:
        data = emissions.data
        self.tags, self.transitions, self.allowed = layer.num_tags, layer.transitions, layer.allowed
        if not self.transitions.shape == self.allowed.shape == (self.tags + 1, self.tags + 1):
            raise OptionError(f"the transitions and masks of this CRF are not those of its {self.tags} tags")
        if data.ndim != 2 or data.shape[1] != self.tags:
            raise OptionError(f"expected emissions of shape (tokens, {self.tags}), got {tuple(data.shape)}")
        self.sizes = checked_lengths(emissions)
        self.compiled = can_use_kernel(data, self.transitions) and can_use_kernel(self.allowed, dtype=torch.bool)
        self.data, self.lengths = data.contiguous(), np.array(self.sizes, np.int64)
        self.width, self.vectors = crf.layout(self.tags)
        self.parts = parts_for(data.shape[0] * self.width * (self.tags + 32), 300_000)

    def lattice(self) -> Lattice:
        return Lattice(self.data, torch.tensor(self.lengths, device=self.data.device), self.transitions, self.allowed)

    def arguments(self) -> tuple[Argument, ...]:
        """Build the transition tables, and return the leading arguments of the CRF's inference and loss kernels."""
        size = crf.workspace_size(self.width, max(self.sizes, default=0))
        tables = empty(crf.tables_size(self.width)), self.tags, self.width
        launch_parallel(crf.prepare(), 1, *tables, self.transitions.contiguous(), self.allowed.contiguous())
        return *tables, self.data, self.lengths, len(self.sizes), self.data.shape[0], empty(self.parts * size), size

    def infer(self, results: Tensor, paths: Tensor | None) -> None:
        totals = np.empty(len(self.sizes))
        launch_parallel(crf.infer(vectors=self.vectors), self.parts, *self.arguments(), totals, results, paths)
        self._require_paths(totals.tolist())

    def marginals(self) -> Tensor:
        if self.compiled:
            marginals = empty(*self.data.shape)
            self.infer(marginals, None)
            return marginals
        with torch.no_grad():
            totals, marginals = self.lattice().marginals()
        self._require_paths(totals.where(~(totals < -Lattice.IMPOSSIBLE), -math.inf).tolist())
        return marginals

    def _require_paths(self, totals: list[float]) -> None:
        if -math.inf in totals:
            raise DataError(f"no sequence of {self.sizes[totals.index(-math.inf)]} tags is legal under the CRF's masks")


class _Likelihood(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, data: Tensor, transitions: Tensor, batch: _Batch, tags: Tensor, wanted: bool) -> Tensor:
        losses, width, parts = np.empty(len(batch.sizes)), batch.width, batch.parts
        gradients = empty(*data.shape) if wanted else None
        counts, size = empty(parts * 4 * width * width), products.gradient_workspace_size(width, "float32")
        product_workspace, _held = workspace(parts * size)
        kernel = crf.likelihood(vectors=batch.vectors)
        launch_parallel(kernel, parts, *batch.arguments(), losses, tags, gradients, counts, product_workspace, size)
        save(ctx, gradients, counts)
        ctx.sizes = parts, batch.tags + 1, width
        return torch.scalar_tensor(sum(losses.tolist()), dtype=torch.float32, device="cpu")

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        (gradients, counts), states = saved(ctx), ctx.sizes[1]
        of_transitions = empty(states, states)
        launch_parallel(crf.transition_gradient(), 1, of_transitions, as_buffer(counts), *ctx.sizes, factor.item())
        return gradients * factor, of_transitions, None, None, None
