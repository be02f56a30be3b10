"""What the DDP hook adds to plain all-reduces of the same buckets, for GPT-2 and ResNet-50.

    python -m benchmarks.hooks

Two ranks talk over loopback, where no network hides the cost of padding, balancing and checks.
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import qcomm
from benchmarks.timing import print_table, verdict
from qcomm.cli.launch import start_ranks
from qcomm.integrations import one_node

MOST_EXTRA_BYTES = 0.02
ROUNDS = 9
MODELS: dict[str, Callable[[], nn.Module]] = {
    "GPT-2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config()),
    "ResNet-50": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(num_labels=1000)
    ),
}


class Sum(nn.Module):
    def __init__(self, shapes: list[torch.Size]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(map(torch.zeros, shapes))

    def forward(self) -> torch.Tensor:
        return torch.stack([weight.sum() for weight in self.weights]).sum()


def measure(shapes: list[torch.Size], format: str, feedback: bool) -> tuple[float, float, float]:
    """The hook's extra bytes, and the median seconds of a step's buckets without and with it."""
    model = DistributedDataParallel(Sum(shapes), gradient_as_bucket_view=True)
    state = qcomm.compress_ddp(model, format, error_feedback=feedback)
    for _ in range(2):  # DDP settles its buckets after the first step
        model().backward()
    buckets = model.reducer._get_zeros_like_grad_buckets()
    for bucket in buckets:
        bucket.buffer().normal_()

    def plain() -> None:
        for bucket in buckets:
            qcomm.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, format=format)

    def hooked() -> None:
        torch.futures.wait_all([qcomm.allreduce_hook(state, bucket) for bucket in buckets])

    before, times = state.bytes_sent, {plain: [], hooked: []}
    for _ in range(ROUNDS):
        for rival, taken in times.items():
            dist.barrier()
            start = time.perf_counter()
            rival()
            taken.append(time.perf_counter() - start)
    # Of two ranks, each sends half of the values twice.
    ideal = sum(shape.numel() for shape in shapes) * qcomm.get_format(format).bits_per_value / 8
    extra = (state.bytes_sent - before) / ROUNDS / ideal - 1
    return extra, statistics.median(times[plain]), statistics.median(times[hooked])


def main(device: torch.device) -> None:
    one_node.silence()
    rows = []
    for name, build in MODELS.items():
        with torch.device("meta"):
            shapes = [parameter.shape for parameter in build().parameters()]
        for format, feedback in (("int8", False), ("rot5", False), ("rot6", False), ("rot6", True)):
            extra, plain, hooked = measure(shapes, format, feedback)
            label = f"`{format}`{' with error feedback' * feedback}"
            met = verdict(extra < MOST_EXTRA_BYTES)
            rows.append(
                [name, label, f"{extra:.3%}", met, f"{plain * 1e3:.0f}", f"{hooked / plain:.2f}"]
            )
    if dist.get_rank() == 0:
        print_table(
            ["Model", "Format", "Extra bytes", "Under 2%", "Plain, ms", "Hook / plain"], rows
        )


if __name__ == "__main__":
    start_ranks(2, main)
