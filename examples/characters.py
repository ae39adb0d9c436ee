"""Small models of the text of Python's help topics, for demo.py and tasks.py."""

import functools
from collections import OrderedDict
from pydoc_data.topics import topics

import torch
from torch import nn

from gradclip.torch import kaiming_

TEXT = "".join(topics.values())
LETTERS = {letter: index for index, letter in enumerate(sorted(set(TEXT)))}
WINDOW = 32


class Recurrent(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(LETTERS), 32)
        self.rnn = nn.RNN(32, width, batch_first=True)
        self.head = nn.Linear(width, len(LETTERS))

    def forward(self, letters: torch.Tensor) -> torch.Tensor:
        return self.head(self.rnn(self.embedding(letters))[0])


class Residual(nn.Module):
    """Twelve blocks and no normalisation, on each letter and the three before it."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(LETTERS), width // 4)
        self.blocks = nn.ModuleList(
            nn.Sequential(OrderedDict(relu=nn.ReLU(), linear=nn.Linear(width, width)))
            for _ in range(12)
        )
        self.head = nn.Linear(width, len(LETTERS))
        kaiming_(self.blocks)

    def forward(self, letters: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(nn.functional.pad(letters, (3, 0)).unfold(1, 4, 1)).flatten(2)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)


class Transformer(nn.Module):
    """Two causal blocks, which normalise first."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(LETTERS), width)
        self.positions = nn.Embedding(WINDOW, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, len(LETTERS))
        for table in (self.embedding, self.positions):
            nn.init.normal_(table.weight, std=0.02)  # as in GPT-2

    def forward(self, letters: torch.Tensor) -> torch.Tensor:
        length = letters.shape[1]
        hidden = self.embedding(letters) + self.positions.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden))


@functools.cache
def split() -> tuple[torch.Tensor, torch.Tensor]:
    """The text to train on, and the last tenth, which is held out."""
    encoded = torch.tensor([LETTERS[letter] for letter in TEXT])
    return encoded[: len(TEXT) * 9 // 10], encoded[len(TEXT) * 9 // 10 :]


def batch(generator: torch.Generator, size: int = 32) -> tuple[torch.Tensor, torch.Tensor]:
    windows = split()[0].unfold(0, WINDOW + 1, 1)
    chosen = windows[torch.randint(len(windows), (size,), generator=generator)]
    return chosen[:, :-1], chosen[:, 1:]


def loss_of(model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


@torch.no_grad()
def held_out_loss(model: nn.Module) -> float:
    windows = split()[1].unfold(0, WINDOW + 1, WINDOW)
    return loss_of(model, windows[:, :-1], windows[:, 1:]).item()


def frequency_loss() -> float:
    """The held-out loss of guessing by letter frequency. A model above it has learnt nothing."""
    training, held_out = split()
    counts = training.bincount(minlength=len(LETTERS)) + 1
    return -(counts / counts.sum()).log()[held_out].mean().item()
