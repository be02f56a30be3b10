"""The encode, decode and recode kernels. Each program hands a tile of GROUPS groups to `loops.py`.

An argument that is None is compiled out. Sizes are exempt from Triton's specialisation, so a new
size needs no new kernel. Offsets are int64. `F` is a `wire.Wire`, and so is recode's `SOURCE`.
"""

import triton
import triton.language as tl

from qcomm.triton.codec.loops import Payloads, Scaled, Tile, decode_tile, encode_tile
from qcomm.triton.codec.strides import Bounds, Firsts, Strided, Wraps, divide

_SIZES = ["first_program", "groups", "short", "row_groups", "payload_stride", "k"]
_SCALARS = ["factor", "divisor", "residual_scale", "seed"]
_kernel = triton.jit(do_not_specialize=[*_SIZES, *_SCALARS, "payload", "out_payload"])


@_kernel
def encode_kernel(
    first_program: tl.int64,
    groups: tl.int64,
    short: "tl.tensor | None",
    row_groups: tl.int64,
    row_divider: "tl.tensor | None",
    row_excess: "tl.tensor | None",
    input: tl.tensor,
    step: tl.tensor,
    between: "Wraps",
    within: "Wraps",
    factor: "tl.tensor | None",
    out_payload: tl.tensor,
    residual: "tl.tensor | None",
    residual_between: "Wraps",
    residual_within: "Wraps",
    residual_scale: "tl.tensor | None",
    seed: "tl.tensor | None",
    F: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """out_payload = pack(input * factor + residual * residual_scale)"""
    start = (first_program + tl.program_id(0).to(tl.int64)) * GROUPS
    source = Scaled(Strided(input, step, between, within), factor)
    feedback = Scaled(Strided(residual, 1, residual_between, residual_within), residual_scale)
    if short is not None and start + GROUPS >= groups:
        last = _locate(start, groups, short, None, None, None, F, GROUPS)
        encode_tile(source, last, out_payload, feedback, seed, None, F, LANES)
        tl.debug_barrier()
    else:
        tile = _locate(start, groups, None, row_groups, row_divider, row_excess, F, GROUPS)
        encode_tile(source, tile, out_payload, feedback, seed, None, F, LANES)


@_kernel
def decode_kernel(
    first_program: tl.int64,
    groups: tl.int64,
    short: "tl.tensor | None",
    row_groups: tl.int64,
    row_divider: "tl.tensor | None",
    row_excess: "tl.tensor | None",
    payload: tl.tensor,
    payload_stride: tl.int64,
    k: tl.int32,
    factor: "tl.tensor | None",
    divisor: "tl.tensor | None",
    out: tl.tensor,
    step: tl.tensor,
    between: "Wraps",
    within: "Wraps",
    F: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """out = sum(unpack(payload[i]) for i in range(k)) * factor / divisor"""
    PIECES: tl.constexpr = (F.group_size + LANES - 1) // LANES  # one program per piece
    program = first_program + tl.program_id(0).to(tl.int64)
    start = program // PIECES * GROUPS
    base = (program % PIECES).to(tl.int32) * LANES
    source = Payloads(payload, payload_stride, k, factor, divisor)
    if short is not None and start + GROUPS >= groups:
        last = _locate(start, groups, short, None, None, None, F, GROUPS)
        decode_tile(source, last, base, Strided(out, step, between, within), F, LANES)
        tl.debug_barrier()
    else:
        tile = _locate(start, groups, None, row_groups, row_divider, row_excess, F, GROUPS)
        decode_tile(source, tile, base, Strided(out, step, between, within), F, LANES)


@_kernel
def recode_kernel(
    first_program: tl.int64,
    groups: tl.int64,
    short: "tl.tensor | None",
    payload: tl.tensor,
    payload_stride: tl.int64,
    k: tl.int32,
    factor: "tl.tensor | None",
    divisor: "tl.tensor | None",
    out_payload: tl.tensor,
    residual: "tl.tensor | None",
    residual_scale: "tl.tensor | None",
    seed: "tl.tensor | None",
    SOURCE: tl.constexpr,
    F: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """out_payload = pack(what `decode_kernel` would give + residual * residual_scale)"""
    start = (first_program + tl.program_id(0).to(tl.int64)) * GROUPS
    source = Payloads(payload, payload_stride, k, factor, divisor)
    feedback = Scaled(Strided(residual, 1, (), ()), residual_scale)
    if short is not None and start + GROUPS >= groups:
        last = _locate(start, groups, short, None, None, None, F, GROUPS)
        encode_tile(source, last, out_payload, feedback, seed, SOURCE, F, LANES)
        tl.debug_barrier()
    else:
        tile = _locate(start, groups, None, None, None, None, F, GROUPS)
        encode_tile(source, tile, out_payload, feedback, seed, SOURCE, F, LANES)


@triton.jit
def _locate(
    start: tl.tensor,
    groups: tl.tensor,
    short: "tl.tensor | None",
    row_groups: "tl.tensor | None",
    row_divider: "tl.tensor | None",
    row_excess: "tl.tensor | None",
    F: tl.constexpr,
    GROUPS: tl.constexpr,
) -> "Tile":
    """Return the `Tile` of GROUPS groups that begins at group `start`.

    The last group may lack `short` values, or each row's last group may end in padding. Otherwise
    the group length is a scalar, which lets Triton vectorize accesses, so the kernels put their
    last program in a separate branch. The barrier that ends that branch only makes the two differ:
    Triton would merge identical branches, and their masks with them.
    """
    place = tl.arange(0, GROUPS)[:, None]
    group = start + place
    offset = place.to(tl.int64) * F.group_size
    length = F.group_size
    if short is not None:
        length -= tl.where(group == groups - 1, short, 0)
    if row_excess is not None:
        row = divide(group, row_divider)
        offset += row * row_excess
        # Multiply: through a `tl.where`, Triton 3.8 loses the padding's divisibility hint.
        length += (group + 1 == (row + 1) * row_groups).to(tl.int32) * row_excess
    count = tl.minimum(groups - start, GROUPS).to(tl.int32)
    return Tile(start, count, Firsts(start * F.group_size, offset), Bounds(place < count, length))
