"""docs/api.md is true to the code: its names, its signatures and its exceptions."""

import ast
import builtins
import copy
import functools
import inspect
import re
import sys
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn, ones
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from transformers import Trainer, TrainingArguments

import qcomm
from qcomm import norm
from qcomm.comm import private_groups
from qcomm.integrations import torchrec
from tests import api_reference
from tests.integrations.models import fsdp_mesh
from tests.programs import ROOT
from tests.trainers.engines import initialize

PUBLIC = {
    "lossless." * (value.__module__ == "qcomm.lossless") + value.__name__: value
    for value in api_reference.public()
}
DOCUMENTED = PUBLIC | {
    member.__qualname__: member
    for value in PUBLIC.values()
    for member in api_reference.members(value).values()
    if inspect.isfunction(member)
}


def test_the_page_is_up_to_date():
    assert api_reference.PAGE.read_text() == api_reference.page(), "run `make api-docs`"


def test_it_covers_every_module_that_has_public_names():
    files = [path for path in (ROOT / "qcomm").rglob("*.py") if "\n__all__" in path.read_text()]
    parts = [path.relative_to(ROOT).with_suffix("").parts for path in files]
    modules = {".".join(each).removesuffix(".__init__") for each in parts}
    assert {name for name in modules if "._" not in name} == set(api_reference.MODULES)


@pytest.mark.parametrize("name", [n for n, each in DOCUMENTED.items() if "Args:" in each.__doc__])
def test_described_arguments_exist(name):
    described = api_reference._terms(api_reference._sections(DOCUMENTED[name])["Args"])
    assert described, "the Args section was not parsed"
    assert set(described) <= set(inspect.signature(DOCUMENTED[name]).parameters)


@pytest.mark.parametrize("name", [name for name in norm.__all__ if name[0].isupper()])
def test_norm_modules_take_torchs_arguments(name):
    assert inspect.signature(getattr(norm, name)) == inspect.signature(getattr(nn, name))


def calls_in_prose(page):
    """Yield (name, call) for each span of inline code that calls a public name."""
    spans = re.findall(r"`((?:qcomm\.[\w.]*?)?\b(\w+)\([^`\n]+\))`", page.read_text())
    for code, name in spans:
        if name in PUBLIC:
            yield name, ast.parse(code, mode="eval").body


def test_calls_in_the_manuals_prose_fit_the_signatures():
    pages = [page for page in (ROOT / "docs").glob("*.md") if page != api_reference.PAGE]
    calls = [call for page in pages for call in calls_in_prose(page)]
    assert calls
    for name, call in calls:
        keywords = {each.arg: each.value for each in call.keywords if each.arg}
        inspect.signature(PUBLIC[name]).bind_partial(*call.args, **keywords)


# LOCAL and ON_RANKS map a public name and an exception that its docstring promises to a case:
# either arguments for that name, or a function that raises the exception.

INTS, BYTES = ones(2, 4).long(), ones(17).byte()
CODEC = qcomm.QuantizedCommCodec("int8")


def without_torchrec(function, *args):
    with mock.patch.dict(sys.modules, {"torchrec.distributed.types": None}):
        function(*args)


def in_compiled_code(function, *args):
    """Only pretend, since the compiler would wrap the error. tests/interception really compiles."""
    with mock.patch("torch.compiler.is_compiling", return_value=True):
        function(*args)


def compress_a_trainer(*formats):
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(nn.Linear(2, 2), TrainingArguments(folder, use_cpu=True))
        for format in formats:
            PUBLIC["compress_trainer"](trainer, format)


def both(case):
    """A case whose error is both a ValueError and a RuntimeError."""
    return {"ValueError": case, "RuntimeError": case}


def called(kind, *args, shape):
    """Cases that call a module with the wrong type, and with the wrong number of channels."""
    return {"TypeError": lambda: kind(*args)([1.0]), **both(lambda: kind(*args)(ones(shape)))}


def mx4_decoder(*wrong_element):
    errors = {"TypeError": (ones(17),), "ValueError": (BYTES[:3],)}
    return errors | {"NotImplementedError": (BYTES, 32, *wrong_element)}


MX4_ENCODER = {
    "TypeError": (INTS,),
    "ValueError": (ones(4), 3),
    "NotImplementedError": (ones(4), 32, 2, 2),
}
NEEDS_FLOATS = {"TypeError": (INTS,)}
LOCAL = {
    "use_backend": {"ValueError": ("fast",)},
    "get_format": {
        "TypeError": (8,),
        "ValueError": ("int7",),
        "NotImplementedError": ("mx4:mbits=2",),
    },
    "encoded_size": {"TypeError": (1.5, "mx4"), "ValueError": (-1, "mx4")},
    "encode": {"TypeError": (INTS, "mx4"), "ValueError": (ones(64), "mx4", BYTES)},
    "decode": {"TypeError": (ones(17), "mx4"), "ValueError": (BYTES, "mx4", 33)},
    "lossless.encode": {"TypeError": ([1.0],), "ValueError": (ones(2), ones(3))},
    "lossless.decode": {"TypeError": (ones(17),), "ValueError": (BYTES,)},
    "measure_error": {"TypeError": (INTS, "mx4")},
    "compare_formats": {"TypeError": (3,), "ValueError": ({"steps": INTS},)},
    "Monitor": {"TypeError": (3,), "ValueError": lambda: qcomm.Monitor(every=0)},
    "batch_norm": {"TypeError": (INTS, ones(4), ones(4)), **both((ones(2, 4), None, None))},
    "layer_norm": {"TypeError": (ones(4), 4), **both((ones(4), (3,)))},
    "rms_norm": {"TypeError": (ones(4), 4), **both((ones(4), (3,)))},
    "group_norm": {"TypeError": (ones(2, 4), 2.0), **both((ones(2, 4), 3))},
    "convert": {
        "TypeError": (nn.ReLU(), torch.int8),
        "ValueError": lambda: norm.convert(nn.ReLU(), torch.half, keep_fp32=["rope"]),
    },
    "BatchNorm1d": called(norm.BatchNorm1d, 4, shape=(2, 3)),
    "BatchNorm2d": called(norm.BatchNorm2d, 4, shape=(2, 3, 2, 2)),
    "BatchNorm3d": called(norm.BatchNorm3d, 4, shape=(2, 3, 2, 2, 2)),
    "SyncBatchNorm": called(norm.SyncBatchNorm, 4, shape=(2, 3)),
    "LayerNorm": called(norm.LayerNorm, 4, shape=(2, 3)),
    "RMSNorm": called(norm.RMSNorm, 4, shape=(2, 3)),
    "GroupNorm": called(norm.GroupNorm, 1, 4, shape=(2, 3)),
    "QuantizedCommCodec": {"TypeError": (8,), "ValueError": ("fp16", -1.0)},
    "QuantizedCommCodec.encode": {"TypeError": (CODEC, INTS), "ValueError": (CODEC, ones(33))},
    "QuantizedCommCodec.decode": {"TypeError": (CODEC, ones(40)), "ValueError": (CODEC, BYTES)},
    "QuantizedCommCodec.calc_quantized_size": {
        "TypeError": (CODEC, 32.0),
        **both((CODEC, 33)),
    },
    "QuantizedCommCodec.padded_size": {
        "TypeError": (CODEC, [1.0], [4], 0, None),
        "ValueError": (CODEC, ones(2, 4), [5], 0, None),
    },
    "none_throws": {"AssertionError": (None,)},
    "SparseType.from_int": {"ValueError": (3,)},
    "SparseType.from_dtype": {"ValueError": (torch.int64,)},
    "quantize_mx": {"TypeError": (INTS,), "ValueError": (ones(4), 16)},
    "dequantize_mx": {"TypeError": (ones(17),), "ValueError": (BYTES[:3],)},
    **dict.fromkeys(["fp32_to_mx4", "quantize_mx4", "py_quantize_mx4"], MX4_ENCODER),
    **dict.fromkeys(["mx4_to_fp32", "mx4_to_float"], mx4_decoder(True, 2, 2)),
    **dict.fromkeys(["dequantize_mx4", "py_dequantize_mx4"], mx4_decoder(2, 2)),
    **dict.fromkeys(["fp32_to_fp16_with_clamp", "fp32_to_bf16_with_clamp"], NEEDS_FLOATS),
    **dict.fromkeys(["fp16_to_fp32", "bf16_to_fp32", "measure_fp16_quant_error"], NEEDS_FLOATS),
    "fp32_to_hfp8_with_clamp": {"TypeError": (INTS,), "ValueError": (ones(4), 8)},
    "hfp8_to_fp32": {"TypeError": (ones(4),), "ValueError": (BYTES, 8)},
    "codec_registry": {
        "TypeError": lambda: torchrec.codec_registry("bf16", "bf16", reduce_scatter="bf16"),
        "ValueError": lambda: torchrec.codec_registry("mx4", "mx4", reduce_scatter=["mx4"] * 2),
        "ImportError": lambda: without_torchrec(torchrec.codec_registry, "bf16", "bf16"),
    },
    "get_qcomm_codecs_registry": {
        "TypeError": ("int8",),
        "ImportError": lambda: without_torchrec(torchrec.get_qcomm_codecs_registry, None),
    },
    "allreduce_hook": {"TypeError": (None, None)},
    "HookState": {"TypeError": (8,), "ValueError": ("hfp8",)},
    "HookState.set_format": {
        "TypeError": lambda: qcomm.HookState("rot6").set_format("rot4", overrides="*"),
        "ValueError": lambda: qcomm.HookState("rot6").set_format("hfp8"),
    },
    "State.gather_state_dict": {
        "TypeError": lambda: qcomm.HookState("int8").gather_state_dict(summed="yes"),
        "RuntimeError": lambda: qcomm.HookState("int8").gather_state_dict(),
    },
    "State.load_state_dict": {
        "ValueError": lambda: qcomm.HookState("int8").load_state_dict({}),
        "RuntimeError": lambda: (state := qcomm.HookState("int8")).load_state_dict(
            state.state_dict()
        ),
    },
    "compress": {
        "TypeError": lambda: qcomm.compress("rot6", also="send"),
        "ValueError": ("hfp8",),
        "RuntimeError": lambda: in_compiled_code(qcomm.compress, "rot6"),
    },
    "WeightSync": {"RuntimeError": ("world",)},
    "WeightSync.broadcast": {"RuntimeError": (qcomm.WeightSync(), [INTS], 0)},
    "exact": {"RuntimeError": lambda: in_compiled_code(qcomm.exact)},
    "profile": {
        "TypeError": lambda: qcomm.profile(gbits="100G"),
        "ValueError": lambda: qcomm.profile(gbits=0),
        "RuntimeError": lambda: in_compiled_code(qcomm.profile().__enter__),
    },
    "Traffic.estimate": {
        "TypeError": (qcomm.profile(), "rot6", "100G"),
        "ValueError": (qcomm.profile(), "rot6", float("nan")),
        "RuntimeError": (qcomm.profile(), "rot6", 1),
    },
    "Traffic.to_dict": {"RuntimeError": (qcomm.profile(),)},
    "CompressionCallback": {"TypeError": (8,), "ValueError": ("hfp8",)},
    "compress_trainer": {
        "TypeError": (nn.ReLU(), "rot6"),
        "ValueError": lambda: compress_a_trainer("hfp8"),
        "RuntimeError": lambda: compress_a_trainer("rot6", "rot4"),
    },
    "compress_prepared": {
        "TypeError": (nn.ReLU(), None, "rot6"),
        "ValueError": lambda: PUBLIC["compress_prepared"](Accelerator(cpu=True), nn.ReLU(), "hfp8"),
    },
    "compress_engine": {"TypeError": (nn.ReLU(),), "ValueError": (None, "hfp8")},
    "compress_ddp": {"TypeError": (nn.ReLU(), "int8")},
    "compress_fsdp": {"TypeError": (None, "int8"), "ValueError": (nn.ReLU(), "int8")},
}
for collective, tensors in {
    qcomm.all_reduce: 1,
    qcomm.all_to_all: 1,
    qcomm.reduce_scatter_tensor: 2,
    qcomm.all_gather_into_tensor: 2,
    qcomm.all_to_all_single: 2,
}.items():
    LOCAL[collective.__name__] = {
        "TypeError": functools.partial(collective, *[INTS] * tensors, format="int8"),
        "ValueError": functools.partial(collective, *[ones(4)] * tensors, format="hfp8"),
        "RuntimeError": functools.partial(collective, *[ones(4)] * tensors, format="int8"),
    }


def hook_twice():
    model = DDP(nn.Linear(2, 2))
    for _ in range(2):
        qcomm.compress_ddp(model, "int8")


def second_derivative():
    x = torch.randn(3, 2, requires_grad=True)
    torch.autograd.grad(norm.SyncBatchNorm(2)(x).sum(), x, create_graph=True)


def sharded_state():
    return qcomm.compress_fsdp(fully_shard(nn.Linear(2, 2), mesh=fsdp_mesh(2)), "rot6")


def engine_state(*formats, **zero):
    engine = initialize(nn.Linear(2, 2), 3, zero=zero)
    return [PUBLIC["compress_engine"](engine, format) for format in formats][-1]


def set_format_in_backward():
    model, x = DDP(nn.Linear(2, 2)), ones(2, requires_grad=True)
    state = qcomm.compress_ddp(model, "rot6")
    x.register_hook(lambda _: state.set_format("rot4"))
    model(x).sum().backward()


def on_another_backend():
    layer = nn.Linear(128, 128)
    with mock.patch.dict(private_groups.BUILDERS, clear=True), qcomm.compress("rot8"):
        layer(ones(128)).sum().backward()
        dist.all_reduce(layer.weight.grad, group=dist.new_group())


ON_RANKS = {
    "HookState.set_format": {"RuntimeError": set_format_in_backward},
    "FSDPState.set_format": {
        "TypeError": lambda: sharded_state().set_format(4),
        "ValueError": lambda: sharded_state().set_format("rot4", overrides={"x": "fp32"}),
        "RuntimeError": lambda: copy.copy(sharded_state()).set_format("rot4"),
    },
    "compress_ddp": {
        "ValueError": lambda: qcomm.compress_ddp(
            DDP(nn.Linear(2, 2)), ["int8", "mx4"][dist.get_rank()]
        ),
        "RuntimeError": hook_twice,
    },
    "compress": {"NotImplementedError": on_another_backend},
    "WeightSync": {
        "TypeError": ("world",),
        "ValueError": lambda: qcomm.WeightSync(fsdp_mesh(2, 1)),
    },
    "WeightSync.broadcast": {
        "TypeError": (qcomm.WeightSync(), [1.0], 0),
        "ValueError": (qcomm.WeightSync(), [INTS], 2),
    },
    "SyncBatchNorm": {"RuntimeError": second_derivative},
    "compress_engine": {
        "NotImplementedError": lambda: engine_state("rot6", zero_quantized_gradients=True),
        "RuntimeError": lambda: engine_state("rot6", "rot4"),
    },
    "DeepSpeedState.set_format": {
        "TypeError": lambda: engine_state("rot6").set_format(4),
        "ValueError": lambda: engine_state("rot6").set_format("rot4", overrides={"x": "fp32"}),
        "RuntimeError": lambda: copy.copy(engine_state("rot6")).set_format("rot4"),
    },
}


def test_each_promised_exception_has_a_case():
    promised = {(n, e) for n, each in DOCUMENTED.items() for e in api_reference.exceptions(each)}
    cases = {(n, e) for table in (LOCAL, ON_RANKS) for n, each in table.items() for e in each}
    assert cases == promised


def check(name, error, case):
    with pytest.raises(getattr(builtins, error)):
        case() if callable(case) else DOCUMENTED[name](*case)


@pytest.mark.parametrize(("name", "error"), [(n, e) for n, cases in LOCAL.items() for e in cases])
def test_it_is_raised(name, error):
    if DOCUMENTED[name].__module__ == torchrec.__name__:
        pytest.importorskip("torchrec")
    check(name, error, LOCAL[name][error])


def _check_on_rank(rank, world, name, error):
    check(name, error, ON_RANKS[name][error])


@pytest.mark.parametrize(("name", "error"), [(n, e) for n, each in ON_RANKS.items() for e in each])
def test_it_is_raised_on_every_rank(ranks, name, error):
    if name == "compress_fsdp" and torch.__version__ < "2.13":
        pytest.skip("this torch shards a module over one mesh")
    ranks(2).run(_check_on_rank, name, error)
