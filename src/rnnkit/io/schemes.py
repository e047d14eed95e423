"""Tagging schemes such as BIO: detection, conversion between tags and spans, and legal tag transitions."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnkit.errors import OptionError

PLAIN = "plain"
"""Name of the scheme with no spans, for tags such as VERB."""

RUNS = "unprefixed"
"""Name of the scheme for tags such as PER PER O, where a run of one tag is a span and O is outside."""


class Chunk(NamedTuple):
    """A labelled span of tokens; `end` is excluded."""

    start: int
    end: int
    label: str


class _Letters(NamedTuple):
    """A tagging scheme's prefixes, such as B, I, E and S, for a span's first, inner, last and only token."""

    begin: str
    inside: str
    end: str
    single: str


# Where the tags fit several schemes equally well, the first is taken.
_SCHEMES = {
    "BIO": _Letters("B", "I", "I", "B"),
    "IO": _Letters("I", "I", "I", "I"),
    "IOB1": _Letters("I", "I", "I", "I"),  # but B opens a span that touches another of its label
    "BIOES": _Letters("B", "I", "E", "S"),
    "BMES": _Letters("B", "M", "E", "S"),
    "BILOU": _Letters("B", "I", "L", "U"),
    "BMEWO": _Letters("B", "M", "E", "W"),
    "BIOE": _Letters("B", "I", "E", "B"),
    "IOE2": _Letters("I", "I", "E", "E"),
}
_OPENING, _CLOSING, _PREFIXES = frozenset("BSUW"), frozenset("ELSUW"), frozenset("BIMELSUW")
_FORMS = [form.replace("-", joint) for joint in "-_.:/" for form in ("B-*", "b-*", "*-B", "*-b")]
_STYLES = [form + outside for outside in ("", " -", " _", " 0") for form in _FORMS]
"""How the prefix B and a label * are written and, after a space, what stands for O."""
_OUTSIDE = ("O", "")


@dataclass(frozen=True)
class Scheme:
    """A tagging scheme, identified by its name and optional tag style: `BIO`, or `BIO B_*` for tags such as `B_PER`."""

    name: str

    def __post_init__(self) -> None:
        if self._kind not in (*_SCHEMES, PLAIN, RUNS) or self._style not in _STYLES:
            raise OptionError(f"unknown tag scheme {self.name!r}; expected one of {', '.join(_SCHEMES)}")

    @classmethod
    def detect(cls, sequences: Iterable[Sequence[str]]) -> Scheme:
        """Detect the scheme that covers every tag's prefix and gives the fewest illegal transitions."""
        joined: list[str | None] = [None]  # None is the edge of a sentence
        for tags in sequences:
            joined += [*tags, None]
        pairs = Counter(pairwise(joined))
        counts: Counter[str] = Counter()
        for (_, tag), count in pairs.items():
            if tag is not None:
                counts[tag] += count
        for style in (style for style in _STYLES if len(style) == 3 or (style[4] in counts and "O" not in counts)):
            parsed = {tag: _parse(tag, style) for tag in counts}
            if kind := _best_kind(pairs, parsed):
                return cls(kind if style == _STYLES[0] else f"{kind} {style}")
        return cls(RUNS if len(counts) > 1 and counts["O"] > 0.4 * counts.total() else PLAIN)

    @property
    def has_spans(self) -> bool:
        return self.name != PLAIN

    @property
    def has_prefixes(self) -> bool:
        return self._kind in _SCHEMES

    def spans(self, tags: Sequence[str]) -> list[Chunk]:
        """Decode tags to spans by conlleval's rules, even if the sequence is illegal. Each plain tag is one span."""
        if self.name == PLAIN:
            return [Chunk(index, index + 1, tag) for index, tag in enumerate(tags)]
        style = self._style if self.has_prefixes else RUNS
        chunks = []
        start, open_label = 0, None
        for index, tag in enumerate(tags):
            letter, label = _parse(tag, style) or ("S", tag)
            if open_label is not None and (letter == "O" or letter in _OPENING or label != open_label):
                chunks.append(Chunk(start, index, open_label))
                open_label = None
            if open_label is None and letter != "O":
                start, open_label = index, label
            if letter in _CLOSING:
                chunks.append(Chunk(start, index + 1, label))
                open_label = None
        if open_label is not None:
            chunks.append(Chunk(start, len(tags), open_label))
        return chunks

    def tags(self, chunks: Iterable[tuple[int, int, str]], length: int) -> list[str]:
        """Encode non-overlapping spans as a legal sequence of `length` tags."""
        tags = [self._write(*_OUTSIDE)] * length
        letters = _SCHEMES.get(self._kind, _SCHEMES["IO"])
        previous = None
        for start, end, label in sorted(chunks):
            tags[start:end] = [self._write(letters.inside, label)] * (end - start)
            tags[end - 1] = self._write(letters.end, label)
            first = letters.single if end - start == 1 else letters.begin
            tags[start] = self._write("B" if self._kind == "IOB1" and previous == (start, label) else first, label)
            previous = (end, label)
        return tags

    def tagset(self, labels: Iterable[str]) -> list[str]:
        """List every tag that spans with these labels can need, starting with the outside tag if there is one."""
        letters = _alphabet(self._kind) if self.has_prefixes else ["I"]
        tags = [self._write(letter, label) for label in labels for letter in letters]
        return [self._write(*_OUTSIDE), *tags] if self.has_spans else tags

    def allowed(self, tagset: Sequence[str]) -> tuple[NDArray[np.bool_], NDArray[np.bool_], NDArray[np.bool_]]:
        """Return boolean masks over `tagset` of the legal first tags, transitions [from, to] and last tags."""
        legal = np.ones((len(tagset) + 1, len(tagset) + 1), dtype=np.bool_)  # the last row and column are the edge
        if self.has_prefixes:
            parsed = [*(_parse(tag, self._style) or _OUTSIDE for tag in tagset), _OUTSIDE]
            legal[:] = [[_may_follow(self._kind, before, after) for after in parsed] for before in parsed]
        return legal[-1, :-1].copy(), legal[:-1, :-1].copy(), legal[:-1, -1].copy()

    @property
    def _kind(self) -> str:
        return self.name.partition(" ")[0]

    @property
    def _style(self) -> str:
        return self.name.partition(" ")[2] or _STYLES[0]

    def _write(self, letter: str, label: str) -> str:
        return _write(letter, label, self.name)


def stray_tags(tags: Collection[str]) -> list[str]:
    """List the tags that lack a prefix such as `B-`, in a tag set that otherwise uses prefixes."""
    parsed = {tag: _parse(tag, _STYLES[0]) for tag in tags}
    labels = Counter(parts[1] for parts in parsed.values() if parts and parts[1])
    return [tag for tag, parts in parsed.items() if parts is None] if max(labels.values(), default=0) > 1 else []


@lru_cache(maxsize=1 << 14)
def _parse(tag: str, style: str) -> tuple[str, str] | None:
    """Split a tag into its prefix and label, or return None if it is not written in this style."""
    if tag == "O" or (style != RUNS and (tag == style[4:] != "" or (tag == "o" and style.islower()))):
        return _OUTSIDE
    if style == RUNS:
        return "I", tag
    letter, joint, label = (tag[-1:], tag[-2:-1], tag[:-2]) if style[0] == "*" else (tag[:1], tag[1:2], tag[2:])
    well_joined = len(tag) == 1 or (joint == style[1] and label != "")
    if well_joined and letter.upper() in _PREFIXES and letter.islower() == style.islower():
        return letter.upper(), label
    return None


@lru_cache(maxsize=1 << 14)
def _write(letter: str, label: str, scheme: str) -> str:
    if scheme in (PLAIN, RUNS):
        return label or letter
    style = scheme.partition(" ")[2] or _STYLES[0]
    if letter == "O" and style[4:]:
        return style[4:]
    letter = letter.lower() if style.islower() else letter
    if not label:
        return letter
    return f"{label}{style[1]}{letter}" if style[0] == "*" else f"{letter}{style[1]}{label}"


def _alphabet(kind: str) -> list[str]:
    return ["B", "I"] if kind == "IOB1" else list(dict.fromkeys(_SCHEMES[kind]))


def _may_follow(kind: str, before: tuple[str, str], after: tuple[str, str]) -> bool:
    same_label = before[0] != "O" and before[1] == after[1]
    if kind == "IOB1":
        return after[0] != "B" or same_label
    begin, inside, end, single = _SCHEMES[kind]
    continues = same_label and before[0] in (begin, inside) and after[0] in (inside, end)
    return continues or (before[0] in ("O", end, single) and after[0] in ("O", begin, single))


def _best_kind(pairs: Counter[tuple[str | None, str | None]], parsed: dict[str, tuple[str, str] | None]) -> str | None:
    parts: dict[str | None, tuple[str, str]] = {tag: value for tag, value in parsed.items() if value is not None}
    letters = {letter for letter, _ in parts.values()} - {"O"}
    if len(parts) < len(parsed) or not letters:
        return None
    parts[None] = _OUTSIDE
    illegal = {
        kind: sum(count for (one, two), count in pairs.items() if not _may_follow(kind, parts[one], parts[two]))
        for kind in _SCHEMES
        if letters <= set(_alphabet(kind))
    }
    if not illegal:
        return None
    kind = min(illegal, key=illegal.__getitem__)
    # Bare letters may be plain tags, such as E and I for exon and intron: they must read as spans do.
    is_bare = not any(label for _, label in parts.values())
    return None if is_bare and ("B" not in letters or illegal[kind] > 0.02 * pairs.total()) else kind
