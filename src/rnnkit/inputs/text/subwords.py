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
_MAX_LINE_LENGTH = 16_000  # characters; before version 0.2.3, a word of over 65,535 aborts the process


def learn_subwords(texts: Iterable[str], merges: int) -> bytes:
    """Train a SentencePiece model with every byte, every character of the texts, and up to `merges` longer pieces.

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
    chunks = (line[at : at + _MAX_LINE_LENGTH] for line in lines for at in range(0, len(line), _MAX_LINE_LENGTH))
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=chunks,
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
            max_sentence_length=4 * _MAX_LINE_LENGTH,  # in bytes
            minloglevel=2,
        )
    except RuntimeError as error:
        raise DataError(f"subwords cannot be learned from this text; use --unit char or word ({error})") from error
    return model.getvalue()


def load_subwords(model: bytes) -> Any:
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(model_proto=model)


def pieces_of(processor: Any) -> list[str]:
    """List the vocabulary of a SentencePiece processor, without its special symbols."""
    return [processor.id_to_piece(number) for number in range(_SPECIAL_PIECES, processor.get_piece_size())]


def is_byte(piece: str) -> bool:
    """Whether a piece is a byte fallback, such as <0xE2>, which encodes part of a character unseen in training."""
    return bool(_BYTE.fullmatch(piece))


def join_subwords(pieces: Sequence[str]) -> str:
    """Detokenise subword pieces. Bytes that are not valid UTF-8 become U+FFFD."""
    runs = groupby(pieces, is_byte)
    text = "".join(
        bytes(int(piece[1:-1], 16) for piece in run).decode(errors="replace") if are_bytes else "".join(run)
        for are_bytes, run in runs
    )
    return text.replace(SPACE_MARK, " ").removeprefix(" ")
