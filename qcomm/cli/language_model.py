"""The demo's workload: a small transformer that predicts the next byte of a text."""

import math
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

CONTEXT = 64
SHORTEST_TEXT = 20 * (CONTEXT + 1)


def python_manual() -> bytes:
    """Return the topics of `help()`, an English text that ships with every Python."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics)).encode()


class Corpus:
    """A text's bytes, of which the last tenth is held out."""

    def __init__(self, text: bytes, device: torch.device) -> None:
        data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        training, held_out = data.tensor_split([len(data) * 9 // 10])
        self._windows, self._device = training.unfold(0, CONTEXT + 1, 1), device
        windows = held_out.unfold(0, CONTEXT + 1, CONTEXT)
        self.validation = windows[:: math.ceil(len(windows) / 256)].to(device, torch.int64)

    def batch(self, size: int, generator: torch.Generator) -> Tensor:
        starts = torch.randint(len(self._windows), (size,), generator=generator)
        return self._windows[starts].to(self._device, torch.int64)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    """Takes [batch, CONTEXT + 1] bytes, and returns the mean loss in nats per predicted byte."""

    def __init__(self, width: int = 128, layers: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)
        for embedding in (self.bytes, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.blocks(self.bytes(windows[:, :-1]) + self.positions.weight)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), windows[:, 1:].flatten())


def train(
    model: nn.Module, corpus: Corpus, steps: int, batch: int = 12, seed: int = 0
) -> Iterator[tuple[float, float]]:
    """Train with AdamW, yielding each step's loss and seconds. Each rank draws its own batches."""
    generator = torch.Generator().manual_seed(seed * 65537 + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.1 * steps + 1), (steps - step) / (0.9 * steps))
    )
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(corpus.batch(batch, generator))
        loss.backward()
        optimizer.step()
        schedule.step()
        yield loss.item(), time.perf_counter() - start


def validation_loss(model: nn.Module, corpus: Corpus) -> float:
    with torch.no_grad():
        return float(model(corpus.validation))
