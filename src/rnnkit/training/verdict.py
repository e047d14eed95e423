"""Judges a run by its validation results: whether it is still learning, and what to tell the user at its end."""

from rnnkit.storage.history import History

GROWTH = 1.5
"""A run that is still learning is planned to be this many times as long as it is so far."""
_WORTHWHILE_GAIN = 0.1  # the fall in validation loss, as a fraction, that justifies such growth
_NEGLIGIBLE_GAIN = 0.025  # as a fraction of the first validation loss, or a loss that tends to 0 would never end a run
_MIN_LOSS_FALL = 0.05  # a run whose loss has fallen by a smaller fraction has learned next to nothing


def still_learning(history: History) -> bool:
    """Whether the last third of the updates so far lowered the validation loss enough to make the run longer."""
    earlier = [each.valid_loss for each in history.epochs if GROWTH * each.updates <= history.updates]
    if not earlier:
        return False
    gain = min(earlier) - min(each.valid_loss for each in history.epochs)
    return gain > max(_WORTHWHILE_GAIN * abs(min(earlier)), _NEGLIGIBLE_GAIN * abs(earlier[0]))


def learned_nothing(history: History, untrained_loss: float, lower_is_better: bool) -> bool:
    """Whether the kept weights get nothing right, or have about the loss of untrained ones."""
    best = history.best
    loss_is_flat = min(best.train_loss, best.valid_loss) > (1 - _MIN_LOSS_FALL) * untrained_loss > 0
    return loss_is_flat or (best.score == 0 and not lower_is_better)


def beats_guessing(score: float, guessing: float, lower_is_better: bool, items: int) -> bool:
    """Whether an accuracy or an error is better than that of the best constant answer, by more than chance."""
    if lower_is_better:
        return score < guessing * (1 - 1 / items)  # fitting one free number gains about this much by chance
    return bool(score > guessing + 1.5 * (max(guessing * (1 - guessing), 0) / items) ** 0.5)
