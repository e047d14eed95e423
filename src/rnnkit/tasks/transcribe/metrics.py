"""Word and character error rates: the total edit distance, divided by the total length of the references."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnkit.errors import require
from rnnkit.tasks.metrics.bootstrap import confidence_interval


def edit_scores(gold: Sequence[str], predicted: Sequence[str], *, interval: bool = True) -> dict[str, Any]:
    """Compute WER and CER. Case and punctuation matter, and a space counts as a character."""
    jiwer = require("jiwer", "audio")
    words, characters = jiwer.process_words(list(gold), list(predicted)), jiwer.cer(list(gold), list(predicted))
    errors, sizes = list(map(_edits, words.alignments)), list(map(len, words.references))
    return {
        "wer": float(words.wer),
        "cer": float(characters),
        "items": len(gold),
        "words": sum(sizes),
        "interval": confidence_interval("wer", [errors, sizes], _rate) if interval else None,
    }


def word_errors(gold: str, predicted: str) -> int:
    return _edits(require("jiwer", "audio").process_words(gold, predicted).alignments[0])


def _edits(alignment: Sequence[Any]) -> int:
    wrong = (chunk for chunk in alignment if chunk.type != "equal")
    return sum(max(each.ref_end_idx - each.ref_start_idx, each.hyp_end_idx - each.hyp_start_idx) for each in wrong)


def _rate(errors: Any, sizes: Any) -> Any:
    return errors / np.where(sizes > 0, sizes, 1)
