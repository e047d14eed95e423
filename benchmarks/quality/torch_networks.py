"""The networks that a competent PyTorch user would write, on torch.nn and pytorch-crf."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torchcrf import CRF

PAD, UNKNOWN = 0, 1


class Batch(NamedTuple):
    words: Tensor  # (batch, time)
    lengths: Tensor  # (batch,)
    spellings: Tensor  # (distinct tokens, letters): each token of the batch is spelled once
    spelling_of: Tensor  # (batch, time)


def index(symbols: Iterable[str]) -> dict[str, int]:
    return {symbol: number for number, symbol in enumerate(Counter(symbols), 2)}


def padded(rows: list[list[int]]) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


class Encoder(nn.Module):
    """Word vectors of 100, a character BiLSTM of 32 if asked for, and a packed BiLSTM of 128."""

    size = 256

    def __init__(self, sentences: list[list[str]], spell: bool) -> None:
        super().__init__()
        self.word_ids = index(token.lower() for tokens in sentences for token in tokens)
        self.letter_ids = index(letter for tokens in sentences for token in tokens for letter in token)
        self.words = nn.Embedding(len(self.word_ids) + 2, 100, padding_idx=PAD)
        nn.init.normal_(self.words.weight, std=0.1)
        self.letters = nn.Embedding(len(self.letter_ids) + 2, 32, padding_idx=PAD)
        self.speller = nn.LSTM(32, 32, bidirectional=True) if spell else None
        self.lstm = nn.LSTM(164 if spell else 100, self.size // 2, bidirectional=True, batch_first=True)
        self.dropout = nn.Dropout(0.4)

    def batch(self, sentences: list[list[str]]) -> Batch:
        words = padded([[self.word_ids.get(token.lower(), UNKNOWN) for token in tokens] for tokens in sentences])
        lengths = torch.tensor([len(tokens) for tokens in sentences])
        if self.speller is None:
            return Batch(words, lengths, words, words)
        distinct: dict[str, int] = {}
        places = padded([[distinct.setdefault(token, len(distinct)) for token in tokens] for tokens in sentences])
        spellings = padded([[self.letter_ids.get(letter, UNKNOWN) for letter in token] for token in distinct])
        return Batch(words, lengths, spellings, places)

    def forward(self, batch: Batch) -> Tensor:
        words = batch.words.masked_fill(torch.rand(batch.words.shape) < 0.08, UNKNOWN) if self.training else batch.words
        x = self.words(words)
        if self.speller is not None:
            _, (last, _) = self.speller(_pack(self.letters(batch.spellings), (batch.spellings != PAD).sum(1)))
            x = torch.cat([x, torch.cat(tuple(last), -1)[batch.spelling_of]], -1)
        x = self.dropout(x)
        if batch.lengths.min() == x.shape[1]:  # no padding, so no packing: PyTorch's faster path
            return self.dropout(self.lstm(x)[0])
        return self.dropout(pad_packed_sequence(self.lstm(_pack(x, batch.lengths))[0], batch_first=True)[0])


class Labeller(nn.Module):
    """An encoder and a score for each label. `targets` and `predict` use the labels' own names."""

    def __init__(self, sentences: list[list[str]], labels: Iterable[str], spell: bool) -> None:
        super().__init__()
        self.labels = sorted(set(labels))
        self.label_ids = {label: number for number, label in enumerate(self.labels)}
        self.encoder = Encoder(sentences, spell)
        self.output = nn.Linear(Encoder.size, len(self.labels))

    def targets(self, tags: list[list[str]]) -> Tensor:
        return padded([[self.label_ids[tag] for tag in row] for row in tags])


class Tagger(Labeller):
    def __init__(self, sentences: list[list[str]], labels: Iterable[str], spell: bool) -> None:
        super().__init__(sentences, labels, spell)
        self.crf = CRF(len(self.labels), batch_first=True)

    def loss(self, batch: Batch, tags: Tensor) -> Tensor:
        return -self.crf(self.output(self.encoder(batch)), tags, batch.words != PAD, reduction="mean")

    def predict(self, batch: Batch) -> list[list[str]]:
        paths = self.crf.decode(self.output(self.encoder(batch)), batch.words != PAD)
        return [[self.labels[tag] for tag in path] for path in paths]


class TokenScorer(Labeller):
    """A tagger with no CRF, which gives each token's probabilities."""

    def loss(self, batch: Batch, tags: Tensor) -> Tensor:
        real = batch.words != PAD
        return nn.functional.cross_entropy(self.output(self.encoder(batch))[real], tags[real])

    def predict(self, batch: Batch) -> list[list[list[float]]]:
        rows = self.output(self.encoder(batch)).softmax(-1).tolist()
        return [row[:length] for row, length in zip(rows, batch.lengths.tolist(), strict=True)]


class Classifier(Labeller):
    def scores(self, batch: Batch) -> Tensor:
        return self.output(self.encoder(batch).masked_fill((batch.words == PAD)[..., None], -1e4).amax(1))

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.scores(batch), labels[:, 0])

    def predict(self, batch: Batch) -> list[str]:
        return [self.labels[label] for label in self.scores(batch).argmax(-1).tolist()]


class CharacterModel(nn.Module):
    def __init__(self, text: str, hidden: int) -> None:
        super().__init__()
        self.ids = index(text)
        self.embedding = nn.Embedding(len(self.ids) + 2, 64)
        self.lstm = nn.LSTM(64, hidden, batch_first=True)
        self.dropout = nn.Dropout(0.1)
        self.output = nn.Linear(hidden, len(self.ids) + 2)

    def encode(self, text: str) -> Tensor:
        """The text's numbers, after a line feed from which the first character is predicted."""
        return torch.tensor([self.ids.get(character, UNKNOWN) for character in "\n" + text])

    def forward(self, ids: Tensor, state: tuple[Tensor, Tensor] | None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        output, (h, c) = self.lstm(self.embedding(ids), state)
        return self.output(self.dropout(output)), (h.detach(), c.detach())

    @torch.inference_mode()
    def sample(self, length: int) -> str:
        """One step at a time on `LSTMCell`, which is quicker at this than `LSTM`."""
        cell = nn.LSTMCell(self.lstm.input_size, self.lstm.hidden_size)
        cell.load_state_dict({name.removesuffix("_l0"): value for name, value in self.lstm.state_dict().items()})
        characters, token, state, drawn = ["", "", *self.ids], self.encode(""), None, []
        for _ in range(length):
            state = cell(self.embedding(token), state)
            token = torch.multinomial(self.output(state[0]).softmax(-1), 1)[0]
            drawn.append(characters[int(token)])
        return "".join(drawn)


def _pack(x: Tensor, lengths: Tensor) -> nn.utils.rnn.PackedSequence:
    return pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
