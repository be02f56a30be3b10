"""Ways to run a function of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Work = Callable[..., Sequence[Tensor]]  # must not modify its arguments
Way = Callable[..., Sequence[Tensor]]  # takes a `Work` and its arguments


def compiler(device: torch.device) -> str:
    """Choose torch.compile's backend. On a CPU, Inductor needs a C++ compiler and many seconds."""
    return "inductor" if device.type == "cuda" else "aot_eager"


def compiled(function: Any, device: torch.device) -> Any:
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False, backend=compiler(device))


def called(work: Work, *inputs: Tensor) -> Sequence[Tensor]:
    return work(*inputs)


def repeated(work: Work, *inputs: Tensor) -> Sequence[Tensor]:
    """The results of a second call, which reuses what the first planned for other values."""
    work(*map(torch.ones_like, inputs))
    return work(*inputs)


def replayed(work: Work, *inputs: Tensor) -> list[Tensor]:
    """The results of a CUDA graph that was captured, and first replayed, on other values."""
    stream, graph = torch.cuda.Stream(inputs[0].device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(stream.device))
    with torch.cuda.stream(stream):  # restores the stream even if the capture fails
        static = [torch.ones_like(each) for each in inputs]
        work(*static)  # warm up: compiling kernels and connecting NCCL cannot be captured
        # "thread_local" lets NCCL's watchdog thread keep querying earlier work during the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = work(*static)
        graph.replay()
        for target, source in zip(static, inputs, strict=True):
            target.copy_(source)
        graph.replay()
        return [output.cpu() for output in outputs]
