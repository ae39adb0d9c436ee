"""DP-SGD on a stock GPT-2: Opacus samples and accounts, gradclip clips, and this file adds noise.

Needs `pip install opacus transformers`.
"""

import argparse

import torch
from characters import LETTERS, WINDOW, frequency_loss, split
from opacus.accountants import RDPAccountant
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch.nn.functional import cross_entropy
from transformers import GPT2Config, GPT2LMHeadModel

from gradclip.torch import PerExample

LIMIT, NOISE, EXPECTED_BATCH, DELTA = 1.0, 1.0, 128, 1e-5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
steps = parser.parse_args().steps

# What is protected is one example, so the windows of text must not overlap.
examples, held_out = (text.unfold(0, WINDOW + 1, WINDOW + 1) for text in split())
sizes = {"n_positions": WINDOW, "n_embd": 48, "n_layer": 2, "n_head": 2}
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=len(LETTERS), bos_token_id=0, eos_token_id=0, **sizes)
)


def losses_of(windows: torch.Tensor) -> torch.Tensor:
    if len(windows) == 0:  # Poisson sampling may draw no example, and GPT-2 cannot take that
        return torch.zeros(0)
    logits = model(windows[:, :-1]).logits
    return cross_entropy(logits.transpose(1, 2), windows[:, 1:], reduction="none").mean(1)


rate = EXPECTED_BATCH / len(examples)
sampler = UniformWithReplacementSampler(num_samples=len(examples), sample_rate=rate, steps=steps)
accountant = RDPAccountant()
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
per_example = PerExample(model, LIMIT, reduction="sum")

for chosen in sampler:
    optimizer.zero_grad()
    per_example.backward(losses_of(examples[chosen]))
    for param in model.parameters():
        param.grad += torch.randn_like(param) * NOISE * LIMIT
        param.grad /= EXPECTED_BATCH  # the true batch size is private
    optimizer.step()
    accountant.step(noise_multiplier=NOISE, sample_rate=rate)

model.eval()
with torch.no_grad():
    loss = losses_of(held_out).mean()
print(f"Held-out loss {loss:.2f}; guessing by letter frequency gives {frequency_loss():.2f}.")
print(f"Opacus' accountant: epsilon = {accountant.get_epsilon(DELTA):.2f} at delta = {DELTA}.")
