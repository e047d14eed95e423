"""Tiny data for every task, options that train on it in a moment, and a user's cell."""

import torch

import rnnkit
from rnnkit.data.demo import travel_sentences

SENTENCES = travel_sentences(60)
TEXTS = [" ".join(example.tokens) for example in SENTENCES]
DATA = {
    "tag": SENTENCES,
    "classify": [(text, str("leave" in text)) for text in TEXTS],
    "regress": [(text, len(text)) for text in TEXTS],
    "keywords": [(text, text.split()[1:2]) for text in TEXTS],
    "lm": TEXTS,
}
SMALL = {"hidden": 9, "embedding": 7, "epochs": 3, "quiet": True, "threads": 1}


class Leaky(rnnkit.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(state_sizes=(hidden_size,))
        self.input = torch.nn.Linear(input_size, hidden_size)
        self.hidden = torch.nn.Linear(hidden_size, hidden_size, bias=False)

    def forward(self, x, h):
        return 0.5 * h + 0.5 * torch.tanh(self.input(x) + self.hidden(h))
