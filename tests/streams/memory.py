"""What torch's allocator says of device memory."""

import torch

from tests.streams.log import Span


def allocations():
    """Those that a tensor holds now."""
    return [
        Span(block["address"], block["requested_size"])
        for segment in torch.cuda.memory_snapshot(include_traces=False)
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    ]


def pool_of(graph):
    """The memory that is kept for a graph alone, in use or not."""
    return [
        Span(segment["address"], segment["total_size"])
        for segment in torch.cuda.memory_snapshot(include_traces=False)
        if segment["segment_pool_id"] == graph.pool()
    ]


def storage_of(tensor):
    storage = tensor.untyped_storage()
    return Span(storage.data_ptr(), storage.nbytes())


def find(address, spans):
    return next((span for span in spans if span.holds(address)), None)
