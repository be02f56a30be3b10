"""The four collectives as jobs for a lane. Their callers have checked the arguments.

Each job checks that ranks agree, and works through contiguous copies where it needs them.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from qcomm import checks
from qcomm.codec import backends
from qcomm.collectives import all_gather as gathering
from qcomm.collectives import all_reduce as reduction
from qcomm.collectives import all_to_all as exchange
from qcomm.collectives import reduce_scatter as scattering
from qcomm.collectives.encoder import Encoder
from qcomm.comm import agreement
from qcomm.comm.lane import Job, Lane
from qcomm.comm.route import Route
from qcomm.comm.tape import Tape
from qcomm.formats import Format

# Takes the flat output and the flat input.
_Algorithm = Callable[[Lane, Tensor, Tensor], None]


def all_reduce(
    tensor: Tensor, divisor: float, fmt: Format, gather_fmt: Format, encoder: Encoder
) -> Job:
    numel = tensor.numel()
    settings = settings_of("all_reduce", fmt, tensor, tensor, numel, divisor)
    settings["gather_format"] = gather_fmt.spec

    def algorithm(lane: Lane, values: Tensor, _: Tensor) -> None:
        if not lane.is_mesh and reduction.fits_one_phase(lane, values, fmt, gather_fmt):
            reduction.in_one_phase(lane, settings, values, fmt, gather_fmt, divisor, encoder)
        else:
            windows = lane.cached(list, *settings.values())  # the link idles during planning
            _on_route(lane, settings, encoder, functools.partial(in_two_phases, windows), values)

    def in_two_phases(windows: list[reduction.Window], route: Route, values: Tensor) -> None:
        if not windows:
            windows += reduction.plan(route, slice(0, numel), fmt, gather_fmt)
        reduction.all_reduce(route, windows, values, divisor, encoder)

    return on_flat_tensors(algorithm, tensor, tensor)


def reduce_scatter(
    output: Tensor, input: Tensor, divisor: float, fmt: Format, encoder: Encoder
) -> Job:
    settings = settings_of("reduce_scatter_tensor", fmt, output, input, input.numel(), divisor)

    def scatter(route: Route, out: Tensor, values: Tensor) -> None:
        rows = values.view(route.size, len(out))
        scattering.reduce_scatter(route, out, rows, slice(0, len(out)), fmt, divisor, encoder)

    def algorithm(lane: Lane, out: Tensor, values: Tensor) -> None:
        _on_route(lane, settings, encoder, scatter, out, values)

    return on_flat_tensors(algorithm, output, input, spares_input=True)


def all_gather(output: Tensor, input: Tensor, fmt: Format, encoder: Encoder) -> Job:
    settings = settings_of("all_gather_into_tensor", fmt, output, input, input.numel())

    def gather(route: Route, out: Tensor, values: Tensor) -> None:
        gathering.all_gather(route, out.view(route.size, len(values)), values, fmt, encoder)

    def algorithm(lane: Lane, out: Tensor, values: Tensor) -> None:
        _on_route(lane, settings, encoder, gather, out, values)

    return on_flat_tensors(algorithm, output, input, spares_input=True)


def all_to_all(
    output: Tensor,
    input: Tensor,
    splits: agreement.Splits,
    is_even: bool,
    fmt: Format,
    encoder: Encoder,
) -> Job:
    """As in torch, a call `is_even` only if it gives no sizes, so that all ranks agree on that."""
    settings = settings_of("all_to_all_single", fmt, output, input)
    received, sent = (None, None) if is_even else (splits.received, splits.sent)

    def algorithm(lane: Lane, out: Tensor, values: Tensor) -> None:
        link, most_sent = lane.links[0], lane.agree(settings, splits)
        buffers = link, lane.scratch, out, values, received, sent
        if splits.row % fmt.group_size:
            exchange.by_rows(*buffers, fmt, splits.row, encoder)
        else:
            exchange.all_to_all(*buffers, fmt, most_sent, encoder)

    return on_flat_tensors(algorithm, output, input)


def settings_of(
    operation: str,
    fmt: Format,
    output: Tensor,
    input: Tensor,
    length: int | None = None,
    divisor: float | None = None,
) -> dict[str, object]:
    """Return what all ranks must agree on."""
    dtype = input.dtype if input.dtype is output.dtype else f"{input.dtype} to {output.dtype}"
    settings: dict[str, object]
    settings = {"operation": operation, "format": fmt.spec, "length": length, "dtype": dtype}
    return settings if divisor is None else {**settings, "op": "SUM" if divisor == 1 else "AVG"}


def _on_route(
    lane: Lane,
    settings: agreement.Settings,
    encoder: Encoder,
    function: Callable[..., None],
    *tensors: Tensor,
) -> None:
    """Call `function(route, *tensors)` once ranks agree, or play a tape of it."""
    lane.agree(settings)
    route = lane.route
    if route.can_be_taped and not encoder.is_seeded:
        lane.cached(Tape, *settings.values()).run(
            None, functools.partial(function, route), *tensors
        )
    else:
        function(route, *tensors)


def on_flat_tensors(
    algorithm: _Algorithm, output: Tensor, input: Tensor, spares_input: bool = False
) -> Job:
    """Wrap `algorithm` as a job on tensors of any shape and strides.

    `spares_input` copies an input that writing the output, window by window, would overwrite.
    """
    backends.resolve(output)  # an unusable backend raises here, before anything is sent
    target = output.detach()
    source = target if input is output else input.detach()
    needs_copy = spares_input and _overwrites(target, source)

    def job(lane: Lane) -> None:
        readable = source.clone() if needs_copy else source
        if not lane.links:  # nothing is sent, so nothing is quantized
            target.copy_(readable.reshape(target.shape))
            return
        values = _flat(readable)
        in_place = target.is_contiguous() and not target.is_neg()
        if source is target:
            out = values
        else:
            out = _flat(target) if in_place else target.new_empty(target.numel())
        algorithm(lane, out, values)
        if not in_place:
            target.copy_(out.view(target.shape))

    # `inference_mode` is thread-local, so enter it again on the lane's thread.
    return torch.inference_mode()(job) if target.is_inference() else job


def _overwrites(output: Tensor, input: Tensor) -> bool:
    """Whether writing one window of the output could change another window of the input."""
    if not checks.overlap(input, output):
        return False
    offset, row_bytes = input.data_ptr() - output.data_ptr(), min(input.nbytes, output.nbytes)
    return input.dtype is not output.dtype or offset % row_bytes != 0


def _flat(tensor: Tensor) -> Tensor:
    """Return the values in one contiguous row. A lazily negated view must be resolved first."""
    tensor = tensor.resolve_neg().contiguous()
    return tensor if tensor.dim() == 1 else tensor.view(-1)
