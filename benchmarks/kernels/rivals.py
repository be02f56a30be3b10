"""What is timed for each kernel. A worker compiles a task's rivals first, and times them later."""

import functools
import math
from typing import NamedTuple

import torch
from torch import nn

import qcomm
from benchmarks.timing import kernel_timings
from qcomm.codec import backends, lossless, ops
from qcomm.formats import keeping_zeros
from qcomm.formats.lossless import words_of
from qcomm.metrics.advice import HOOK_FORMAT
from qcomm.ref import codec as ref
from qcomm.ref.segment_table import PAD, UNPAD, Entry

CODEC_KERNELS = ("encode", "decode", "recode", "encode, residual", "recode, residual")
STEPS = {"at 3e-4": 3e-4, "at 1e-6": 1e-6, "no base": None}  # how far bf16 weights have moved
_WIDTH = 4096  # of a hook's parameters
_IMAGE = (64, 56, 56)
NORMS = {  # the module, and the shape of one sample
    "layer 1024": (functools.partial(nn.LayerNorm, 1024), (1024,)),
    "layer 4096": (functools.partial(nn.LayerNorm, 4096), (4096,)),
    "rms 1024": (functools.partial(nn.RMSNorm, 1024), (1024,)),
    "rms 4096": (functools.partial(nn.RMSNorm, 4096), (4096,)),
    "batch NCHW": (functools.partial(nn.BatchNorm2d, 64), _IMAGE),
    "batch NHWC": (functools.partial(nn.BatchNorm2d, 64), _IMAGE),
    "group NCHW": (functools.partial(nn.GroupNorm, 32, 64), _IMAGE),
    "group NHWC": (functools.partial(nn.GroupNorm, 32, 64), _IMAGE),
}


class Setting(NamedTuple):
    device: str
    numel: int  # of a codec's fp32 tensor. bf16 tensors have as many, but a norm's input half
    compiler: str
    norm_dtype: torch.dtype

    @property
    def compiles(self):
        return self.compiler != "none"


class Codec(NamedTuple):
    format: str
    kernel: str

    def __str__(self):
        return f"{self.format} {self.kernel}"

    @property
    def is_compiled(self):
        return "residual" not in self.kernel

    def copies(self, numel):
        """Its bytes read and written, over those of a copy of the fp32 tensor."""
        payload = qcomm.encoded_size(numel, self.format) / (4 * numel)
        moved = 3 * payload if self.kernel.startswith("recode") else 1 + payload
        return (moved + 2 * ("residual" in self.kernel)) / 2

    def rivals(self, setting, compile):
        fmt, numel = qcomm.get_format(self.format), setting.numel
        x = torch.randn(numel, device=setting.device)
        out, narrow = torch.empty_like(x), x.bfloat16()
        payload = qcomm.encode(x, fmt)
        seed = ops.draw_seed(fmt, x.device)
        residual = torch.zeros_like(x) if "residual" in self.kernel else None
        if self.kernel == "decode":
            cast = functools.partial(out.copy_, narrow)
            name, tensors, formats, rest = "decode", (payload, out), [fmt], (numel, 1.0)
        elif self.kernel.startswith("encode"):
            cast = functools.partial(narrow.copy_, x)
            name, tensors, formats = "encode", (x, payload), [fmt]
            rest = numel, 1.0, residual, None, seed
        else:  # the mean of two payloads, whose like in torch is the sum of two bf16 tensors
            cast = functools.partial(torch.add, narrow, -narrow, out=torch.empty_like(narrow))
            pair = torch.stack([payload, qcomm.encode(x.flip(0), fmt)])
            name, tensors, formats = "recode", (pair, payload), [fmt, fmt]
            rest = numel, 2.0, residual, None, seed
        specs = [each.spec for each in formats]
        rivals = {
            "copy": functools.partial(out.copy_, x),
            "qcomm": functools.partial(getattr(torch.ops.qcomm, name), *tensors, *specs, *rest),
            "cast": cast,
        }
        if compile and self.is_compiled:
            reference = _compiled(getattr(ref, name), setting.compiler)
            rivals["compiled"] = functools.partial(reference, *tensors, *formats, *rest)
        return rivals


class Lossless(NamedTuple):
    kernel: str
    step: str = "no base"

    is_compiled = False

    def __str__(self):
        return self.kernel if self.kernel == "checksum" else f"{self.kernel}, {self.step}"

    @property
    def copies(self):
        """Its bytes of weights read and written, over those of a copy. The message is left out."""
        return 0.5 if STEPS[self.step] is None else 1

    def rivals(self, setting, compile):
        """Weights have a deviation of 0.02, and a step adds noise of the learning rate's size."""
        weights, rate = torch.randn(setting.numel, device=setting.device) * 0.02, STEPS[self.step]
        x = lossless.as_words((weights + (rate or 0) * torch.randn_like(weights)).bfloat16())
        base = None if rate is None else lossless.as_words(weights.bfloat16())
        words, out = words_of(torch.bfloat16), torch.empty_like(x)
        table = lossless.measure(x, base, words)
        message = table.new_empty(len(table) + int(lossless.body_length(table)))
        lossless.write(x, base, table, message, words)
        arguments = {
            "measure": (x, base, words, table),
            "write": (x, base, table, message, words),
            "decode": (message[None], None if base is None else base[None], out[None], words),
            "checksum": (x[None],),
        }
        ours = functools.partial(getattr(lossless, self.kernel), *arguments[self.kernel])
        return {"copy": functools.partial(out.copy_, x), "qcomm": ours}


LOSSLESS = [
    *(Lossless(kernel, step) for kernel in ("measure", "write", "decode") for step in STEPS),
    Lossless("checksum"),
]


class Hook(NamedTuple):
    """The kernels that a hook runs on bf16 gradients, by default and between two nodes of one."""

    kernel: str

    is_compiled = False

    def __str__(self):
        return self.kernel

    @property
    def copies(self):
        """The fewest bytes of gradients that it could read and write, over those of a copy."""
        return 0.5 if self.kernel == "measure" else 1

    def rivals(self, setting, compile):
        """The bucket holds matrices of up to 4096 x 4096, each with its own rows and columns."""
        rows = min(_WIDTH, setting.numel // _WIDTH)
        size, count = rows * _WIDTH, setting.numel // (rows * _WIDTH)
        numel, all_rows = count * size, count * rows
        entries = [
            Entry(k * size, size, k * size, 0, rows, _WIDTH, 1, k * rows, all_rows + k * _WIDTH)
            for k in range(count)
        ]
        last = Entry(numel, first_row=all_rows, first_column=all_rows + count * _WIDTH)
        table = torch.tensor([*entries, last], device=setting.device)
        x = torch.randn(1, numel, device=setting.device).bfloat16()
        padded, out = torch.empty_like(x), torch.empty_like(x)
        exponents = x.new_zeros(last.first_column, dtype=torch.uint8)
        measure = backends.kernels("balance", "measure", x).measure
        run = backends.kernels("segments", "pad", x).run
        fmt = keeping_zeros(qcomm.get_format(HOOK_FORMAT))
        payload = x.new_empty(fmt.nbytes(numel), dtype=torch.uint8)
        halves, reply = payload.view(2, -1), torch.empty_like(payload[: len(payload) // 2])
        kernels = {
            "measure": lambda: measure(x, exponents, table, all_rows, len(exponents)),
            "pad": lambda: run(PAD, padded, x, table, 0, exponents),
            "encode": lambda: ops.encode(padded[0], payload, fmt.spec, numel),
            "recode": lambda: ops.recode(halves, reply, fmt.spec, fmt.spec, numel // 2, 2.0),
            "decode": lambda: ops.decode(payload, padded[0], fmt.spec, numel),
            "unpad": lambda: run(UNPAD, padded, out, table, 0, exponents),
        }

        def in_turn():
            for kernel in kernels.values():
                kernel()

        in_turn()  # so that each kernel has a real input
        return {"copy": functools.partial(out.copy_, x), "qcomm": kernels.get(self.kernel, in_turn)}


HOOK = [Hook(kernel) for kernel in ("measure", "pad", "unpad", "all of an all-reduce")]


class Norm(NamedTuple):
    name: str

    is_compiled = True

    def __str__(self):
        return self.name

    def rivals(self, setting, compile):
        """Each has a forward pass, and under its name with "+" a backward pass after that."""
        sample = NORMS[self.name][1]
        shape = (max(2, setting.numel // 2 // math.prod(sample)), *sample)
        layout = torch.channels_last if "NHWC" in self.name else torch.contiguous_format
        x, grad, spare = (
            torch.randn(shape, device=setting.device).to(setting.norm_dtype, memory_format=layout)
            for _ in range(3)
        )
        rivals = {"copy": functools.partial(spare.copy_, x.detach())}
        x.requires_grad_()

        def both(module):
            return torch.autograd.grad(module(x), (x, *module.parameters()), grad)

        ours, theirs = _modules(self.name, setting)
        modules = {"qcomm": ours, "eager": theirs}
        if compile:
            modules["compiled"] = _compiled(theirs, setting.compiler)
        for name, module in modules.items():
            rivals[name] = functools.partial(module, x)
            rivals[f"{name}+"] = functools.partial(both, module)
        return rivals


@functools.cache
def _modules(name, setting):
    """Parameters are fp32. Where torch has no kernel for that, it gets the input's dtype."""
    ours, theirs = (NORMS[name][0](device=setting.device) for _ in range(2))
    if "rms" in name or (setting.device != "cpu" and "batch" not in name):
        theirs.to(setting.norm_dtype)
    return qcomm.norm.convert(ours), theirs


@functools.cache
def _compiled(function, compiler):
    return torch.compile(function, fullgraph=True, dynamic=False, backend=compiler)


def set_up(setting):
    torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit = 64  # one function of the reference serves every format
    if torch.device(setting.device).index is not None:
        torch.cuda.set_device(setting.device)


def prepare(task, setting):
    try:
        for call in task.rivals(setting, setting.compiles).values():
            call()
    finally:
        call = None
        torch.cuda.empty_cache()  # for the other workers


def measure(task, setting, compile):
    timings = kernel_timings(task.rivals(setting, compile and setting.compiles), setting.device)
    torch.cuda.empty_cache()
    return timings
