"""The CRF's forward-backward and Viterbi algorithms in plain PyTorch, for devices and dtypes that have no kernel."""

from collections.abc import Callable

import torch
from torch import Tensor


class Lattice:
    """A batch's CRF trellis in plain PyTorch. The last row and column of `transitions` are start and end scores."""

    IMPOSSIBLE = 1e29  # an illegal move costs ten times this, since -inf would make gradients NaN

    def __init__(self, emissions: Tensor, lengths: Tensor, transitions: Tensor, allowed: Tensor) -> None:
        kind = torch.promote_types(emissions.dtype, torch.float32)
        emissions, lowest = emissions.to(kind), -10 * self.IMPOSSIBLE
        self.emissions = emissions.masked_fill(emissions < lowest, lowest)  # clamp would give NaN a gradient of 0
        self.transitions = transitions.to(kind).masked_fill(~allowed, lowest)
        self.occupied = lengths > 0
        self.lengths = lengths[self.occupied]
        self.lasts = self.lengths.cumsum(0) - 1
        self.firsts = self.lasts - self.lengths + 1
        self.longest = max(self.lengths.tolist(), default=0)

    def _sweep(self, combine: Callable[[Tensor, int], Tensor], backward: bool = False) -> tuple[Tensor, Tensor]:
        """Run the CRF's forward or backward recursion, reducing over paths with `combine` (logsumexp or max).

        Returns the score of reaching each tag at each token, up to a constant per token, and each sequence's total.
        """
        transitions = self.transitions.T if backward else self.transitions
        origins, ends, direction = (self.lasts, self.firsts, -1) if backward else (self.firsts, self.lasts, 1)
        arrivals = torch.zeros_like(self.emissions)
        totals = self.emissions.new_zeros(len(self.lengths))
        active = torch.arange(len(self.lengths), device=self.lengths.device)
        arriving = transitions[-1, :-1].expand(len(active), -1)
        for step in range(self.longest):
            going_on = self.lengths[active] > step
            active, arriving = active[going_on], arriving[going_on]
            tokens = origins[active] + direction * step
            scores = arriving + self.emissions[tokens]
            shift = scores.detach().amax(1, keepdim=True)
            arrivals[tokens] = arriving - shift
            totals = totals.index_add(0, active, shift[:, 0])
            arriving = combine((scores - shift)[:, :, None] + transitions[:-1, :-1], 1)
        return arrivals, totals + combine(arrivals[ends] + self.emissions[ends] + transitions[:-1, -1], 1)

    def moves(self, tags: Tensor) -> tuple[Tensor, Tensor]:
        """List the source and target tag of every transition in `tags`, including sequence starts and ends."""
        boundary = torch.full_like(self.lasts, len(self.transitions) - 1)
        sources = tags.roll(1).index_put([self.firsts], boundary)
        return torch.cat([sources, tags[self.lasts]]), torch.cat([tags, boundary])

    def loss(self, tags: Tensor) -> Tensor:
        score = self.emissions.gather(1, tags[:, None]).sum() + self.transitions[self.moves(tags)].sum()
        return self._sweep(torch.logsumexp)[1].sum() - score

    def marginals(self) -> tuple[Tensor, Tensor]:
        """Compute each sequence's log partition function, and the probability of each tag at each token."""
        before, totals = self._sweep(torch.logsumexp)
        after, _ = self._sweep(torch.logsumexp, backward=True)
        totals = totals.new_zeros(len(self.occupied)).masked_scatter(self.occupied, totals)
        return totals, (before + self.emissions + after).softmax(1)

    @torch.no_grad()
    def viterbi(self) -> Tensor:
        scores = self._sweep(torch.amax)[0] + self.emissions
        tags = self.lengths.new_zeros(len(scores))
        following = torch.full_like(self.lengths, len(self.transitions) - 1)
        for step in reversed(range(self.longest)):
            active = self.lengths > step
            tokens = self.firsts[active] + step
            tags[tokens] = following[active] = (scores[tokens] + self.transitions.T[following[active], :-1]).argmax(1)
        return tags
