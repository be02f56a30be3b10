"""Ways to run a function of tensors, other than calling it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Work = Callable[..., Sequence[Tensor]]  # it leaves its arguments alone


def compiler(device: torch.device) -> str:
    """On a CPU, Inductor would need a C++ compiler and many seconds."""
    return "inductor" if device.type == "cuda" else "aot_eager"


def compiled(function: Any, device: torch.device) -> Any:
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False, backend=compiler(device))


def replayed(work: Work, *inputs: Tensor) -> list[Tensor]:
    """The results of a CUDA graph that was captured, and first replayed, on other values."""
    stream, graph = torch.cuda.Stream(inputs[0].device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(stream.device))
    with torch.cuda.stream(stream):  # which is left even if the capture fails
        static = [torch.ones_like(each) for each in inputs]
        work(*static)  # kernels compile and NCCL connects, neither of which can be captured
        # NCCL's watchdog, on its own thread, may go on asking about earlier work.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = work(*static)
        graph.replay()
        for target, source in zip(static, inputs, strict=True):
            target.copy_(source)
        graph.replay()
        return [output.cpu() for output in outputs]


def results(work: Work, inputs: Sequence[Tensor], device: torch.device, graph: bool) -> list[Any]:
    on_device = [each.to(device) for each in inputs]
    return list(replayed(work, *on_device) if graph else work(*on_device))
