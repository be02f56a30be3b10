"""torch.distributed's collectives, with its signatures and a `format`.

Each checks its arguments on the caller's thread, and hands a job to its group's lane.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm import backends, checks, ops
from qcomm.collectives import agreement, arguments, tensor_lists
from qcomm.collectives import all_reduce as reduction
from qcomm.collectives.all_gather import all_gather
from qcomm.collectives.all_to_all import all_to_all
from qcomm.collectives.arguments import Group
from qcomm.collectives.encoder import Encoder
from qcomm.collectives.error_feedback import ErrorFeedback
from qcomm.collectives.lane import lane_of
from qcomm.collectives.nodes import Network, Route
from qcomm.collectives.reduce_scatter import reduce_scatter
from qcomm.formats import Format

# Takes the flat output and the flat input.
_Algorithm = Callable[[Network, Tensor, Tensor, Encoder], None]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def never_compiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`torch.compiler.disable`, without the second that importing the compiler takes."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call


@never_compiled
def all_reduce(
    tensor: Tensor | Sequence[Tensor],
    op: Any = dist.ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    format: str | Format,
    gather_format: str | Format | None = None,
    error_feedback: ErrorFeedback | None = None,
) -> dist.Work | None:
    """Sum or average `tensor` over the ranks, in place. All ranks end with the same bits.

    Values are rounded twice, however many ranks there are: to `format` before the sum, and to
    `gather_format` (by default `format`) after it. Ranks on several nodes first sum inside each
    node, exactly. A 2-D `DeviceMesh` of [nodes, ranks in a node] says which ranks share one.

    Args:
        tensor: one tensor, or a list of them on one device. They travel together, but each is
            rounded by itself, and a row that is zero on every rank stays zero.
        error_feedback: a state that adds what rounding lost in each call to the next.

    Returns:
        A `Work` if `async_op`, and otherwise None. A rank outside `group` gets a warning and None.

    Raises:
        TypeError: an argument is not a dense float tensor, or `group` is not a group or mesh.
        ValueError: `op` is not SUM or AVG; elements of `tensor` share memory; the format hides NaN
            or Inf; `error_feedback` has served other shapes or ranks; or the ranks disagree.
        RuntimeError: there is no process group, or a peer has died or timed out.
    """
    fmt = arguments.wire_format("format", format)
    gather_fmt = arguments.wire_format("gather_format", gather_format or fmt)
    tensors = arguments.writable("tensor", tensor)
    if not isinstance(error_feedback, ErrorFeedback | None):
        raise TypeError(
            f"error_feedback must be a qcomm.ErrorFeedback, not {error_feedback!r}; make one, and "
            "pass the same one in every call"
        )
    average = arguments.averages(op)
    groups = _groups("all_reduce", group, most=2)
    if not groups:
        return None
    divisor = float(math.prod(each.size() for each in groups) if average else 1)
    if error_feedback or not isinstance(tensor, Tensor):
        reducer = error_feedback.reducer_for(tensors, groups) if error_feedback else None
        return tensor_lists.start(tensors, groups, async_op, (fmt, gather_fmt), divisor, reducer)
    numel = tensor.numel()
    settings = _settings("all_reduce", fmt, tensor, tensor, numel, average)
    settings["gather_format"] = gather_fmt.spec

    def algorithm(network: Network, values: Tensor, _: Tensor, encoder: Encoder) -> None:
        if len(groups) == 1 and reduction.fits_one_phase(network, values, fmt, gather_fmt):
            link = network.links[0]
            reduction.in_one_phase(link, settings, values, fmt, gather_fmt, divisor, encoder)
        else:
            _on_route(network, settings, encoder, in_two_phases, values)

    def in_two_phases(route: Route, encoder: Encoder, values: Tensor) -> None:
        windows = reduction.plan(route, slice(0, numel), fmt, gather_fmt)
        reduction.all_reduce(route, windows, values, divisor, encoder)

    return _run(algorithm, groups, tensor, tensor, async_op, fmt, gather_fmt)


@never_compiled
def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    format: str | Format,
) -> dist.Work | None:
    """Sum or average `input` over the ranks, and leave its r-th equal part in rank r's `output`.

    Returns:
        A `Work` if `async_op`, and otherwise None. A rank outside `group` gets a warning and None.

    Raises:
        TypeError: an argument is not a dense float tensor, or `group` is not a group or mesh.
        ValueError: `op` is not SUM or AVG; `input` is not one `output` for each rank; the format
            hides NaN or Inf; or the ranks disagree.
        RuntimeError: there is no process group, or a peer has died or timed out.
    """
    fmt = arguments.wire_format("format", format)
    arguments.pair("output", output, "input", input)
    average = arguments.averages(op)
    groups = _groups("reduce_scatter_tensor", group)
    if not groups:
        return None
    ranks = groups[0].size()
    arguments.multiple("input", input, "output", output, ranks)
    settings = _settings("reduce_scatter_tensor", fmt, output, input, input.numel(), average)
    divisor = float(ranks if average else 1)

    def scatter(route: Route, encoder: Encoder, out: Tensor, values: Tensor) -> None:
        rows = values.view(ranks, len(out))
        reduce_scatter(route, out, rows, slice(0, len(out)), fmt, divisor, encoder)

    def algorithm(network: Network, out: Tensor, values: Tensor, encoder: Encoder) -> None:
        _on_route(network, settings, encoder, scatter, out, values)

    return _run(algorithm, groups, output, _safe_input(input, output), async_op, fmt)


@never_compiled
def all_gather_into_tensor(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: Group = None,
    async_op: bool = False,
    *,
    format: str | Format,
) -> dist.Work | None:
    """Join every rank's `input_tensor` in `output_tensor`, which gets the same bits everywhere.

    Returns:
        A `Work` if `async_op`, and otherwise None. A rank outside `group` gets a warning and None.

    Raises:
        TypeError: an argument is not a dense float tensor, or `group` is not a group or mesh.
        ValueError: `output_tensor` is not one `input_tensor` for each rank; the format hides NaN or
            Inf; or the ranks disagree.
        RuntimeError: there is no process group, or a peer has died or timed out.
    """
    fmt = arguments.wire_format("format", format)
    arguments.pair("output_tensor", output_tensor, "input_tensor", input_tensor)
    groups = _groups("all_gather_into_tensor", group)
    if not groups:
        return None
    ranks, numel = groups[0].size(), input_tensor.numel()
    arguments.multiple("output_tensor", output_tensor, "input_tensor", input_tensor, ranks)
    settings = _settings("all_gather_into_tensor", fmt, output_tensor, input_tensor, numel)

    def gather(route: Route, encoder: Encoder, out: Tensor, values: Tensor) -> None:
        all_gather(route, out.view(ranks, numel), values, fmt, encoder)

    def algorithm(network: Network, out: Tensor, values: Tensor, encoder: Encoder) -> None:
        _on_route(network, settings, encoder, gather, out, values)

    input_tensor = _safe_input(input_tensor, output_tensor)
    return _run(algorithm, groups, output_tensor, input_tensor, async_op, fmt)


@never_compiled
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
    *,
    format: str | Format,
) -> dist.Work | None:
    """Split `input` along its first dimension, send split r to rank r, and join what arrives.

    Splits may have any size, zero too. Without sizes they are equal.

    Returns:
        A `Work` if `async_op`, and otherwise None. A rank outside `group` gets a warning and None.

    Raises:
        TypeError: an argument is not a dense float tensor, or `group` is not a group or mesh.
        ValueError: the sizes do not add up to a tensor's rows; the format hides NaN or Inf; or the
            ranks disagree.
        RuntimeError: there is no process group, or a peer has died or timed out.
    """
    fmt = arguments.wire_format("format", format)
    arguments.pair("output", output, "input", input)
    groups = _groups("all_to_all_single", group)
    if not groups:
        return None
    ranks = groups[0].size()
    splits = agreement.Splits(
        arguments.splits("input_split_sizes", input_split_sizes, "input", input, ranks),
        arguments.splits("output_split_sizes", output_split_sizes, "output", output, ranks),
        *(tensor.numel() // max(1, len(tensor)) for tensor in (input, output)),
    )
    settings = _settings("all_to_all_single", fmt, output, input)
    # As in torch, only a call with no sizes takes NCCL's own all-to-all, so that all ranks do.
    given = any(s is not None and len(s) for s in (output_split_sizes, input_split_sizes))
    received, sent = (splits.received, splits.sent) if given else (None, None)

    def algorithm(network: Network, out: Tensor, values: Tensor, encoder: Encoder) -> None:
        link, most_sent = network.links[0], 0
        if agreement.wanted(network.device):
            most_sent = agreement.check_splits(link, settings, splits)
        all_to_all(link, network.scratch, out, values, received, sent, fmt, most_sent, encoder)

    return _run(algorithm, groups, output, input, async_op, fmt)


def _groups(operation: str, group: Group, most: int = 1) -> list[dist.ProcessGroup]:
    groups = arguments.groups(group, most)
    if not groups:
        warnings.warn(f"{operation} does nothing on a rank outside its group", stacklevel=4)
    return groups


def _settings(
    operation: str,
    fmt: Format,
    output: Tensor,
    input: Tensor,
    length: int | None = None,
    average: bool | None = None,
) -> dict[str, object]:
    """What all ranks must agree on."""
    dtype = input.dtype if input.dtype is output.dtype else f"{input.dtype} to {output.dtype}"
    settings: dict[str, object]
    settings = {"operation": operation, "format": fmt.spec, "length": length, "dtype": dtype}
    return settings if average is None else {**settings, "op": "AVG" if average else "SUM"}


def _on_route(
    network: Network,
    settings: agreement.Settings,
    encoder: Encoder,
    function: Callable[..., None],
    *tensors: Tensor,
) -> None:
    """Call `function(route, encoder, *tensors)` once ranks agree, or play a tape of it."""
    if agreement.wanted(network.device):
        agreement.check(network.links, settings)
    route = network.route
    if route.can_be_taped and not encoder.is_seeded:
        call = functools.partial(function, route, encoder)
        network.tape_of(*settings.values()).run(None, call, *tensors)
    else:
        function(route, encoder, *tensors)


def _safe_input(input: Tensor, output: Tensor) -> Tensor:
    """A copy, if writing one window of the output could change another window of the input."""
    if not checks.overlap(input, output):
        return input
    row_bytes = min(input.nbytes, output.nbytes)
    is_a_row = (
        input.dtype is output.dtype and (input.data_ptr() - output.data_ptr()) % row_bytes == 0
    )
    return input if is_a_row else input.detach().clone()


def _run(
    algorithm: _Algorithm,
    groups: Sequence[dist.ProcessGroup],
    output: Tensor,
    input: Tensor,
    async_op: bool,
    *formats: Format,
) -> dist.Work | None:
    """Run `algorithm` on the lane, through contiguous copies where they are needed."""
    backends.resolve(output)  # it may refuse, which is better done before ranks are busy
    target = output.detach()
    source = target if input is output else input.detach()
    stochastic = [fmt for fmt in formats if fmt.is_stochastic]
    seed = ops.draw_seed(stochastic[0], output.device) if stochastic else None
    encoder = Encoder(str(dist.get_rank()), seed) if stochastic else Encoder()

    def job(network: Network) -> None:
        if not network.links:  # nothing is sent, so nothing need be rounded
            target.copy_(source.reshape(target.shape))
            return
        values = _flat(source)
        in_place = target.is_contiguous() and not target.is_neg()
        if source is target:
            out = values
        else:
            out = _flat(target) if in_place else target.new_empty(target.numel())
        algorithm(network, out, values, encoder)
        if not in_place:
            target.copy_(out.view(target.shape))

    if target.is_inference():  # the mode is each thread's own
        job = torch.inference_mode()(job)
    lane = lane_of(groups, output.device)
    if async_op:
        return lane.start(job, [output], source, *([] if seed is None else [seed]))
    lane.run(job)
    return None


def _flat(tensor: Tensor) -> Tensor:
    """Its values as they lie in memory: a lazily negated view holds them with the other sign."""
    tensor = tensor.resolve_neg().contiguous()
    return tensor if tensor.dim() == 1 else tensor.view(-1)
