"""A region's sums and activations as jobs that quantize them."""

import functools

import torch
from torch import Tensor

from qcomm.collectives import jobs
from qcomm.collectives.encoder import Encoder
from qcomm.comm.lane import Job, Lane
from qcomm.formats import Format
from qcomm.interception import gradient_sums, rules
from qcomm.interception.calls import Call, Tensors
from qcomm.interception.gradient_sums import Gradients


def job(
    call: Call,
    outputs: Tensors,
    inputs: Tensors,
    known: Gradients | None,
    fmt: Format,
    encoder: Encoder,
) -> Job:
    """Return the job for one piece of a call. Unless it is `known`, it holds activations."""
    ranks, (output, *_), (input, *_) = call.group.size(), outputs, inputs
    if call.collective == "all_to_all":
        return _all_to_all(call, outputs, inputs, fmt, encoder)
    if call.collective == "all_gather":
        return _all_gather(outputs, input, fmt, encoder)
    divisor = float(ranks if rules.averages(call) else 1)
    if call.collective == "all_reduce" and known is None:
        return jobs.all_reduce(output, divisor, fmt, fmt, encoder)
    summing = jobs.reduce_scatter if known is None else functools.partial(gradient_sums.job, known)
    if call.collective == "all_reduce" or len(inputs) == 1:
        source = output if call.collective == "all_reduce" else input
        return summing(output, source, divisor, fmt, encoder)

    def from_a_list(lane: Lane) -> None:
        rows = _stacked(inputs, max(each.numel() for each in inputs))
        own = rows.new_empty(rows.shape[1])
        summing(own, rows.view(-1), divisor, fmt, encoder)(lane)
        _unstack([own], [output])

    return from_a_list


def _all_gather(outputs: Tensors, input: Tensor, fmt: Format, encoder: Encoder) -> Job:
    if len(outputs) == 1:
        return jobs.all_gather(outputs[0], input, fmt, encoder)

    def job(lane: Lane) -> None:
        own = _stacked([input], max(each.numel() for each in outputs))
        rows = own.new_empty(len(outputs), own.numel())
        jobs.all_gather(rows, own, fmt, encoder)(lane)
        _unstack(rows.unbind(), outputs)

    return job


def _all_to_all(
    call: Call, outputs: Tensors, inputs: Tensors, fmt: Format, encoder: Encoder
) -> Job:
    splits = call.split_values()
    if len(inputs) == 1:
        return jobs.all_to_all(outputs[0], inputs[0], splits, not any(call.splits), fmt, encoder)

    def job(lane: Lane) -> None:
        joined = torch.cat([each.reshape(-1) for each in inputs])
        arrived = joined.new_empty(sum(splits.received))
        jobs.all_to_all(arrived, joined, splits, False, fmt, encoder)(lane)
        _unstack(arrived.split_with_sizes(splits.received), outputs)

    return job


def _stacked(tensors: Tensors, width: int) -> Tensor:
    """Copy each tensor into one row of a matrix, padded with zeros to `width`."""
    rows = tensors[0].new_empty(len(tensors), width)
    for row, tensor in zip(rows, tensors, strict=True):
        row[: tensor.numel()].view(tensor.shape).copy_(tensor)
        row[tensor.numel() :].zero_()
    return rows


def _unstack(rows: Tensors, tensors: Tensors) -> None:
    for row, tensor in zip(rows, tensors, strict=True):
        tensor.copy_(row[: tensor.numel()].view(tensor.shape))
