"""An LSTM language model in training.

An embedding, two layers of nn.LSTM and a decoder, trained by Adam in float32 with its gradients
clipped. On a GPU it is 1,500 wide, on 64 sequences of 128 tokens. On the CPU it is a small one.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace

import torch
from torch import nn

VARIANTS = {
    "training": {"role": "model", "about": "Forward, backward and the optimizer's step."},
}
SIZES = {
    "quick": {"width": 4, "words": 16, "tokens": 2, "batch": 2},
    "report": {"width": 1500, "words": 10000, "tokens": 128, "batch": 64},
}
TIMING_SIZE = {"width": 128, "words": 1024, "tokens": 32, "batch": 16}
DEVICES = {"cpu": "home", "cuda": "home"}
REPORT_SIZE_ON = ["cuda"]
PRELOAD = ["torch._dynamo"]


class LanguageModel(nn.Module):  # type: ignore[misc]
    def __init__(self, words: int, width: int, device: str) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width, device=device)
        self.lstm = nn.LSTM(width, width, num_layers=2, device=device)
        self.decoder = nn.Linear(width, words, device=device)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.decoder(self.lstm(self.words(tokens))[0]).flatten(0, 1)


def setup(device: str, variant: str, size: str) -> SimpleNamespace:
    torch.manual_seed(0)
    shape = SimpleNamespace(**SIZES[size])
    model = LanguageModel(shape.words, shape.width, device)
    text = torch.randint(shape.words, (shape.tokens + 1, shape.batch), device=device)
    return SimpleNamespace(model=model, optimizer=torch.optim.Adam(model.parameters()), text=text)


def step(state: SimpleNamespace) -> None:
    state.optimizer.zero_grad()
    nn.functional.cross_entropy(state.model(state.text[:-1]), state.text[1:].flatten()).backward()
    nn.utils.clip_grad_norm_(state.model.parameters(), 0.25)
    state.optimizer.step()


if __name__ == "__main__":
    import timeit

    SIZES.update(timing=TIMING_SIZE)
    variant, device, size = sys.argv[1:] + ["training", "cpu", "timing"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    print(f"{min(timeit.repeat(lambda: step(state), number=1)):.4f} s a step")
