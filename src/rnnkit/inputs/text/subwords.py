"""Byte-pair encoding (Sennrich et al. 2016) with SentencePiece, which can spell any text and keeps its spaces."""

import io
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from rnnkit.errors import DataError

SPACE_MARK = "▁"

_BYTE = re.compile("<0x[0-9A-F]{2}>")
_SPECIAL_PIECES = 3  # <unk>, <s> and </s>, which are followed by a piece for each byte
_FIRST_MERGE = _SPECIAL_PIECES + 256
_LONGEST_LINE = 16_000  # characters; before version 0.2.3, a word of over 65,535 aborts the process


def learn_subwords(texts: Iterable[str], merges: int) -> bytes:
    """A SentencePiece model with every byte, every character of the texts, and up to `merges` longer pieces.

    Merging stops before the first piece that occurs only once, since that could be a password or a key.
    """
    lines = [line for text in texts for line in text.split("\n")]
    marked = "".join(f" {line}\n" for line in lines).replace(" ", SPACE_MARK)
    model = _train(lines, _FIRST_MERGE + len(set(marked)) + merges)
    pieces = pieces_of(load_subwords(model))[256:]
    merged = [piece for piece in pieces if len(piece) > 1]  # in the order of merging
    for number, piece in enumerate(merged):
        if marked.find(piece, marked.find(piece) + len(piece)) < 0:
            return _train(lines, _FIRST_MERGE + len(pieces) - len(merged) + number)
    return model


def _train(lines: list[str], size: int) -> bytes:
    import sentencepiece

    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(
                line[at : at + _LONGEST_LINE] for line in lines for at in range(0, len(line), _LONGEST_LINE)
            ),
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            max_sentence_length=4 * _LONGEST_LINE,  # in bytes
            minloglevel=2,
        )
    except RuntimeError as error:
        raise DataError(f"subwords cannot be learned from this text; use --unit char or word ({error})") from error
    return model.getvalue()


def load_subwords(model: bytes) -> Any:
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(model_proto=model)


def pieces_of(processor: Any) -> list[str]:
    """Every piece that the processor can split text into."""
    return [processor.id_to_piece(number) for number in range(_SPECIAL_PIECES, processor.get_piece_size())]


def is_byte(piece: str) -> bool:
    """Whether the piece is one of those that spell, in UTF-8, a character that training lacked."""
    return bool(_BYTE.fullmatch(piece))


def join_subwords(pieces: Sequence[str]) -> str:
    """The text that the pieces spell. Bytes that are not valid UTF-8 become U+FFFD."""
    runs = groupby(pieces, is_byte)
    text = "".join(
        bytes(int(piece[1:-1], 16) for piece in run).decode(errors="replace") if are_bytes else "".join(run)
        for are_bytes, run in runs
    )
    return text.replace(SPACE_MARK, " ").removeprefix(" ")
